import pytest
import timm
import torch

from jcas_torch import UNLABELLED, InputError, Segmenter
from jcas_torch.features.backbone import (
    MASK_PATCH_COUNT,
    MIN_SCRIBBLE_PATCH_COUNT,
    SCRIBBLE_PATCH_COUNT,
    Backbone,
    compute_scribble_patch_count,
    load_network,
)
from jcas_torch.features.cache import ImageFeatures
from jcas_torch.features.patches import PatchExtractor
from tests.scenes import make_examples, make_labelled_images, make_small_segmenter


@pytest.mark.usefixtures("untrained_backbones")
@pytest.mark.parametrize("name", ["test_vit", "test_resnet", "test_convnext"])
def test_backbone_returns_requested_patch_count(generator, name):
    random_state = torch.get_rng_state()
    for channel_count in 1, 3, 4:
        (features,) = Backbone(name=name, patches=24)(
            torch.rand(1, channel_count, 20, 30, generator=generator)
        )
        assert features.shape[:2] == (4, 6)
        assert features.isfinite().all()
    assert torch.equal(random_state, torch.get_rng_state())


@pytest.mark.parametrize("name", ["hf-hub:someone/model", "local-dir:/tmp", "../resnet18"])
def test_backbone_name_rejects_external_sources(name):
    with pytest.raises(InputError, match="name"):
        Backbone.from_mapping({"name": name})


@pytest.mark.parametrize("name", ["nothing", "resnet18.nothing"])
def test_unknown_backbone_name_is_rejected(name):
    with pytest.raises(InputError, match="timm has no model"):
        Backbone(name=name)(torch.zeros(1, 3, 8, 8))


@pytest.mark.usefixtures("untrained_backbones")
@pytest.mark.parametrize(
    ("name", "grid_size"), [("beit_base_patch16_224", 14), ("maxvit_pico_rw_256", 16), ("hiera_tiny_224", 14)]
)
def test_fixed_size_backbone_returns_native_grid_for_any_image(generator, name, grid_size):
    (features,) = Backbone(name=name, patches=24)(torch.rand(1, 3, 20, 30, generator=generator))
    assert features.shape[:2] == (grid_size, grid_size)
    assert features.isfinite().all()


def test_network_without_feature_maps_is_rejected_before_download(monkeypatch):
    def create_model(name, pretrained=False, **options):
        assert not pretrained
        return torch.nn.Linear(1, 1)

    monkeypatch.setattr(timm, "create_model", create_model)
    with pytest.raises(InputError, match="gives no feature maps"):
        load_network("resnet18", torch.device("cpu"))


@pytest.mark.usefixtures("untrained_backbones")
def test_backbone_weight_mismatch_is_rejected(tmp_path, monkeypatch):
    data, create_model = make_labelled_images(range(2)), timm.create_model
    make_small_segmenter("dino", unary={"backbone": {"name": "test_vit", "patches": 48}}).fit(data).save(
        tmp_path / "model"
    )
    model, images = Segmenter.load(tmp_path / "model"), data[0][0][None]
    load_network.cache_clear()
    assert model(images).shape == (1, 32, 40)

    def create_perturbed_model(name, **options):
        network = create_model(name, **options)
        network.cls_token.data[0, 0, 0] += 1e-3
        return network

    monkeypatch.setattr(timm, "create_model", create_perturbed_model)
    load_network.cache_clear()
    with pytest.raises(InputError, match="not those that this model was trained on"):
        model(images)


@pytest.mark.usefixtures("untrained_backbones")
@pytest.mark.parametrize(
    ("patches", "has_scribbles", "expected_count"),
    [(None, False, MASK_PATCH_COUNT), (None, True, MIN_SCRIBBLE_PATCH_COUNT), (80, True, 80)],
)
def test_stored_patch_count_follows_the_labels_unless_set(patches, has_scribbles, expected_count, generator):
    ((image, mask),) = make_labelled_images([0])
    mask = mask.masked_fill(has_scribbles & (torch.arange(40) % 20 > 0), UNLABELLED)
    extractor, restored = (PatchExtractor(Backbone(name="test_vit", patches=patches)) for _ in range(2))
    extractor.fit(make_examples([(image, mask)]), generator)
    restored.load_state_dict(extractor.state_dict())
    assert restored(ImageFeatures(image)).words.numel() == pytest.approx(expected_count, rel=0.05)


@pytest.mark.parametrize(("size", "expected_count"), [(64, 338), (308, 22 * 22), (2000, 675)])
def test_scribble_patch_count_is_native_resolution_within_bounds(size, expected_count):
    assert compute_scribble_patch_count(size * size) == expected_count


def test_state_without_scribble_patch_count_keeps_its_resolution():
    extractor = PatchExtractor(Backbone())
    state = extractor.state_dict() | {"from_scribbles": torch.tensor(True)}
    del state["scribble_patch_count"]
    extractor.load_state_dict(state)
    assert extractor.backbone.patch_count == SCRIBBLE_PATCH_COUNT
