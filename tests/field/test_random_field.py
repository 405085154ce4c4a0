import copy
from unittest.mock import patch

import pytest
import torch
from safetensors.torch import load, save
from torch.nn import functional as F

from jcas_torch import UNLABELLED, InputError, RandomField
from jcas_torch.field.settings import FieldSettings
from jcas_torch.utils.sequences import LazySequence
from tests.field.builders import compute_miou, make_box_scenes

TRAIN_BATCH, TEST_BATCH = make_box_scenes(6, seed=0), make_box_scenes(3, seed=1)
IMAGES, LOGITS, MASKS = TEST_BATCH
UNARY_MIOU = compute_miou(MASKS, LOGITS.argmax(1))
PAPER_SETTINGS = {
    "sites": "quickshift",
    "pairwise": ["luv"],
    "points": "sparse",
    "top_down": "histograms",
    "margin": None,
}
VARIANTS = {
    "default": {},
    "paper": PAPER_SETTINGS | {"separate": True, "validate_strengths": False},
    "pixels": {"sites": "pixels", "pairwise": ["contrast"], "top_down": None},
    "cliques": {"sites": "pixels", "cliques": [12, 48], "top_down": None},
    "linear": {"top_down": "linear", "validate_strengths": False},
    "cutting plane": {"learner": {"kind": "cutting_plane"}, "words": 4, "validate_strengths": False},
}


@pytest.fixture(scope="module")
def field():
    return RandomField(3).fit(*TRAIN_BATCH)


@pytest.mark.parametrize("values", VARIANTS.values(), ids=VARIANTS)
def test_variant_improves_miou_and_round_trips_state_dict(values):
    settings = FieldSettings.from_mapping(values)
    fitted = RandomField(3, settings).fit(*TRAIN_BATCH)
    loaded = RandomField(3, FieldSettings.model_validate_json(settings.model_dump_json()))
    loaded.load_state_dict(load(save(fitted.state_dict())))
    labels = loaded(IMAGES, LOGITS)
    assert labels.dtype == torch.int64
    assert labels.equal(fitted(IMAGES, LOGITS))
    assert loaded.strengths == fitted.strengths

    stages = ["bottom_up", "full", *["separate"] * settings.separate]
    results = list(loaded.stream(zip(IMAGES, LOGITS, strict=True), stages))
    assert torch.stack([result["full"] for result in results]).equal(labels)
    for stage in stages:
        assert compute_miou(MASKS, torch.stack([result[stage] for result in results])) > UNARY_MIOU + 10


def test_unfitted_field_improves_miou():
    assert compute_miou(MASKS, RandomField(3)(IMAGES, LOGITS)) > UNARY_MIOU + 5


def test_unary_only_field_returns_argmax(field):
    unary_field = copy.deepcopy(field)
    unary_field.model.full.data[1:] = 0
    assert unary_field(IMAGES, LOGITS).equal(LOGITS.argmax(1))


def test_fit_is_deterministic_and_invariant_to_input_scale(field):
    state = torch.get_rng_state()
    refitted = RandomField(3).fit(4096 * TRAIN_BATCH[0], TRAIN_BATCH[1] / 64, TRAIN_BATCH[2])
    assert refitted.model.full.equal(field.model.full)
    assert refitted(4096 * IMAGES, LOGITS / 64).equal(field(IMAGES, LOGITS))
    assert torch.get_rng_state().equal(state)


def test_lazy_sequences_of_mixed_sizes_are_read_at_most_twice():
    reads = []

    def make_lazy_sequence(name, batch):
        return LazySequence(
            lambda i: reads.append((name, i)) or batch[i, ..., : 48 - 3 * i, i:], range(len(batch))
        )

    fitted = RandomField(3).fit(*map(make_lazy_sequence, "ilm", TRAIN_BATCH))
    assert max(map(reads.count, reads)) == 2
    assert compute_miou(MASKS, fitted(IMAGES, LOGITS)) > UNARY_MIOU + 10


@pytest.mark.parametrize("form", ["coarse", "one channel", "both"])
def test_coarse_and_single_channel_logits_match_expanded_logits(form):
    images, logits, masks = make_box_scenes(3, seed=2, num_classes=2, noise=4)
    raw_logits = logits if form == "coarse" else logits.diff(dim=1)
    raw_logits = (raw_logits if form == "one channel" else F.avg_pool2d(raw_logits, 4)).requires_grad_()
    expanded_logits = F.interpolate(raw_logits, (48, 64), mode="bilinear")
    expanded_logits = (
        expanded_logits if form == "coarse" else torch.cat([0 * expanded_logits, expanded_logits], 1)
    )

    field, expected = (
        RandomField(2).fit(images, input_logits, masks) for input_logits in (raw_logits, expanded_logits)
    )
    torch.testing.assert_close(field.state_dict(), expected.state_dict())
    assert field(images, raw_logits).equal(expected(images, expanded_logits))
    actual_gradients, expected_gradients = (
        torch.autograd.grad(field.hinge_loss(images, input_logits, masks), raw_logits)
        for input_logits in (raw_logits, expanded_logits)
    )
    assert actual_gradients[0].any()
    torch.testing.assert_close(actual_gradients, expected_gradients)


def test_coarse_logits_exclude_labels_per_cell():
    cells = torch.randint(3, (1, 12, 16), generator=torch.Generator().manual_seed(0))
    labels = RandomField(3)(IMAGES[:1], F.one_hot(cells).movedim(3, 1).log())
    assert labels.equal(cells.repeat_interleave(4, 1).repeat_interleave(4, 2))


def test_fit_on_one_image_with_missing_class_improves_miou():
    assert len(TRAIN_BATCH[2][0].unique()) == 2
    assert (
        compute_miou(MASKS, RandomField(3).fit(*(batch[:1] for batch in TRAIN_BATCH))(IMAGES, LOGITS))
        > UNARY_MIOU + 10
    )


def test_fit_on_scribbles_improves_miou():
    scribbles = torch.full_like(TRAIN_BATCH[2], UNLABELLED)
    scribbles[:, 24, ::2] = TRAIN_BATCH[2][:, 24, ::2]
    scribbles[0] = UNLABELLED
    assert (
        compute_miou(MASKS, RandomField(3).fit(*TRAIN_BATCH[:2], scribbles)(IMAGES, LOGITS)) > UNARY_MIOU + 10
    )


def test_validation_weakens_harmful_potential():
    speckle = torch.randint(2, (4, 48, 64), generator=torch.Generator().manual_seed(0))
    images, logits = torch.full((4, 1, 48, 64), 0.5), torch.stack([1 - speckle, speckle], 1).float()
    fitted = RandomField(2, FieldSettings(margin=None, by_width=False)).fit(images, logits, speckle)
    assert fitted.strengths["pairwise"] < 1
    assert fitted(images, logits).equal(speckle)


@pytest.mark.parametrize("region_size", [1, 3])
def test_small_confident_region_is_preserved_with_large_weights(field, region_size):
    strong_field = copy.deepcopy(field)
    strong_field.model.full.data[1:] = 100
    logits = torch.zeros(1, 3, 48, 64)
    logits[:, 0] = 2
    logits[:, 2, 20 : 20 + region_size, 30 : 30 + region_size] = 8
    labels = strong_field(torch.full((1, 3, 48, 64), 0.5), logits)
    assert (labels[logits.argmax(1) == 2] == 2).all()


def test_fixed_labels_are_preserved_and_propagate_to_neighbours(field):
    images, logits = torch.full((1, 3, 48, 64), 0.5), torch.zeros(1, 3, 48, 64)
    logits[:, 2] = -torch.inf
    fixed = torch.full((1, 48, 64), UNLABELLED)
    fixed[0, 10:30, 20], fixed[0, 0, 0] = 1, 2
    smoothing_field = copy.deepcopy(field)
    smoothing_field.model.full.data[4:] = 0
    labels = smoothing_field(images, logits, fixed)
    assert labels[fixed != UNLABELLED].equal(fixed[fixed != UNLABELLED])
    assert (labels == 1).sum() == 48 * 64 - 1


def test_detection_box_recovers_low_confidence_object():
    images, logits = torch.zeros(2, 3, 48, 64), torch.zeros(2, 2, 48, 64)
    logits[:, 0] = 4
    images[..., 10:30, 20:50], logits[:, 0, 10:30, 20:50] = 1, 0.5
    box = {
        "boxes": torch.tensor([[18, 8, 52, 32]]),
        "labels": torch.tensor([1]),
        "scores": torch.tensor([0.9]),
    }
    labels = RandomField(2)(images, logits, boxes=[box, {key: value[:0] for key, value in box.items()}])
    assert compute_miou(images[0, 0].long(), labels[0], 2) > 90
    assert not labels[1].any()


@pytest.mark.parametrize("values", [{}, PAPER_SETTINGS], ids=["default", "paper"])
@pytest.mark.parametrize("shape", [(1, 1, 1), (1, 1, 9), (3, 7, 2), (5, 20, 20)])
def test_tiny_constant_images_are_segmented(values, shape):
    images, masks = torch.zeros(2, *shape), torch.ones(2, *shape[1:], dtype=torch.long)
    logits = torch.stack([0 * masks, masks], 1).float()
    assert RandomField(2, FieldSettings(**values)).fit(images, logits, masks)(images, logits).equal(masks)


def test_hinge_gradient_matches_finite_difference(field):
    field, logits = copy.deepcopy(field), LOGITS.clone().requires_grad_()
    loss = field.hinge_loss(IMAGES, logits, MASKS)
    loss.backward()
    assert field.model.full.grad.any()
    step = 1e-2 / logits.grad.abs().max()
    loss_decrease = loss - field.hinge_loss(IMAGES, logits - step * logits.grad, MASKS)
    assert loss_decrease.item() == pytest.approx(step.item() * logits.grad.square().sum().item(), rel=0.2)


def test_hinge_loss_trains_logits_and_projects_negative_weights(field):
    field, logits = copy.deepcopy(field), (-20 * LOGITS[:1]).requires_grad_()
    optimiser = torch.optim.Adam([{"params": [logits], "lr": 10}, {"params": field.parameters(), "lr": 0.01}])
    for _ in range(20):
        optimiser.zero_grad()
        field.hinge_loss(IMAGES[:1], logits, MASKS[:1]).backward()
        optimiser.step()
    assert -0.02 < field.model.full.min() < 0, "only the last optimiser step is unprojected"
    assert compute_miou(MASKS[:1], field(IMAGES[:1], logits)) > 90


def test_hinge_loss_supports_autocast(field):
    with torch.inference_mode():
        fitted = RandomField(3).fit(*TRAIN_BATCH)
    logits = LOGITS.bfloat16().requires_grad_()
    with torch.autocast("cpu"):
        loss = fitted.bfloat16().hinge_loss(IMAGES, logits, MASKS)
    loss.backward()
    assert loss == field.hinge_loss(IMAGES, logits.float(), MASKS)
    assert logits.grad.any()
    assert fitted.model.full.grad.any()


def test_results_ignore_default_dtype(field):
    expected_labels, expected_loss = field(IMAGES, LOGITS), field.hinge_loss(IMAGES, LOGITS, MASKS)
    train_images, train_logits, train_masks = TRAIN_BATCH
    torch.set_default_dtype(torch.float64)
    try:
        fitted = RandomField(3).fit(train_images.double(), train_logits.double(), train_masks)
        loaded, logits = RandomField(3), LOGITS.double().requires_grad_()
        loaded.load_state_dict(fitted.state_dict())
        assert loaded(IMAGES.double(), logits).equal(expected_labels)
        loss = loaded.hinge_loss(IMAGES.double(), logits, MASKS)
        loss.backward()
    finally:
        torch.set_default_dtype(torch.float32)
    assert loss == expected_loss
    assert logits.grad.any()


def test_independent_noise_is_removed_better_than_by_mean_filter():
    def make_noisy_scenes(seed):
        images, _, masks = make_box_scenes(3, seed, num_classes=4)
        masks[..., ::16] = 4  # A thin class must not disable the smoothing of the others.
        noise = torch.randn(3, 5, 48, 64, generator=torch.Generator().manual_seed(seed))
        return images, 1.5 * F.one_hot(masks).movedim(3, 1) + noise, masks

    images, logits, masks = make_noisy_scenes(1)
    labels = RandomField(5).fit(*make_noisy_scenes(0))(images, logits)
    assert (labels == masks).sum() > (F.avg_pool2d(logits, 5, 1, 2).argmax(1) == masks).sum()


def test_hinge_loss_is_zero_for_unlabelled_images(field):
    assert field.hinge_loss(IMAGES, LOGITS, torch.full_like(MASKS, UNLABELLED)) == 0


BOX = {"boxes": torch.tensor([[0, 0, 9, 9]]), "labels": torch.tensor([1]), "scores": torch.ones(1)}
INVALID_CALLS = {
    "logits: some values are NaN": lambda f: f(IMAGES, LOGITS.index_fill(1, torch.tensor(1), torch.nan)),
    "logits: some values are NaN or infinite": lambda f: f(IMAGES, LOGITS + torch.inf),
    "images: some values are NaN": lambda f: f(IMAGES * torch.nan, LOGITS),
    "images: expected B×C×H×W": lambda f: f(IMAGES[0], LOGITS),
    "far from the model's scale": lambda f: f(255 * IMAGES, LOGITS),
    "images: the batch is empty": lambda f: f([], []),
    "images: sizes differ": lambda f: f([IMAGES[0], IMAGES[0, :, 1:]], [LOGITS[0], LOGITS[0, :, 1:]]),
    "logits: expected 3×48×64 .* not 2×48×64": lambda f: f(IMAGES, LOGITS[:, :2]),
    "logits: expected 3×48×64 .* not 3×32×24": lambda f: f.hinge_loss(
        IMAGES, LOGITS.mT[..., ::2, ::2], MASKS
    ),
    "logits: expected 3×48×64 .* not 1×48×64": lambda f: f(IMAGES, LOGITS[:, :1]),
    "logits: expected 3×24×64 .* not 3×48×64": lambda f: f(IMAGES[:, :, ::2], LOGITS),
    "logits: some values are NaN or inf": lambda f: f(IMAGES, LOGITS[..., ::2, ::2] - torch.inf),
    "logits: 2 items for 3 images": lambda f: f(IMAGES, LOGITS[:2]),
    "fixed: 3 is neither": lambda f: f(IMAGES, LOGITS, 0 * MASKS + 3),
    "masks: -100 is neither": lambda f: f.hinge_loss(IMAGES, LOGITS, 0 * MASKS - 100),
    "masks: expected 48×64 integers": lambda f: RandomField(3).fit(IMAGES, LOGITS, MASKS.float()),
    "masks: no pixel is labelled": lambda f: RandomField(3).fit(IMAGES, LOGITS, 0 * MASKS + UNLABELLED),
    "boxes: labels": lambda f: f(IMAGES, LOGITS, boxes=[BOX | {"labels": torch.tensor([3])}] * 3),
    "boxes: scores": lambda f: f(IMAGES, LOGITS, boxes=[BOX | {"scores": -torch.ones(1)}] * 3),
    "boxes: expected for each image a dict": lambda f: f(IMAGES, LOGITS, boxes=[BOX["boxes"]] * 3),
    "stages: .* not 'separate'": lambda f: next(f.stream([], ["separate"])),
    "num_classes": lambda f: RandomField(256),
    "separate needs": lambda f: FieldSettings.from_mapping({"separate": True}),
}


@pytest.mark.parametrize("message", INVALID_CALLS)
def test_invalid_input_error_names_argument(field, message):
    with pytest.raises(InputError, match=message):
        INVALID_CALLS[message](field)


def test_negative_weight_is_treated_as_zero(field):
    negative, zero = copy.deepcopy(field), copy.deepcopy(field)
    negative.model.full.data[1:4], zero.model.full.data[1:4] = -1, 0
    assert negative(IMAGES, LOGITS).equal(zero(IMAGES, LOGITS))
    assert not negative(IMAGES, LOGITS).equal(field(IMAGES, LOGITS))
    assert negative.hinge_loss(IMAGES, LOGITS, MASKS) == zero.hinge_loss(IMAGES, LOGITS, MASKS)


@pytest.mark.parametrize("weight", [torch.nan, torch.inf])
def test_non_finite_weights_are_rejected(field, weight):
    invalid_field = copy.deepcopy(field)
    invalid_field.model.full.data[1] = weight
    with pytest.raises(InputError, match="infinite or NaN"):
        invalid_field(IMAGES, LOGITS)


def test_interest_points_are_detected_only_for_stages_that_use_them(field):
    field = copy.deepcopy(field)
    field.model.full.data.clamp_(min=0.05)
    with patch.object(field.builder.words, "detector", wraps=field.builder.words.detector) as detector_spy:
        list(field.stream([(IMAGES[0], LOGITS[0])], ["bottom_up"]))
        assert not detector_spy.called
        list(field.stream([(IMAGES[0], LOGITS[0])], ["bottom_up", "full", "without_words"]))
        assert detector_spy.call_count == 1


def test_failed_fit_leaves_state_unchanged(field):
    field_copy = copy.deepcopy(field)
    with pytest.raises(InputError, match="no pixel is labelled"):
        field_copy.fit(255 * IMAGES, LOGITS, torch.full_like(MASKS, UNLABELLED))
    torch.testing.assert_close(field_copy.state_dict(), field.state_dict(), rtol=0, atol=0)


def test_fit_preserves_parameter_identity():
    field = RandomField(3)
    (weights,) = field.parameters()
    assert field.fit(*TRAIN_BATCH).model.full is weights


def test_labels_and_gradients_stay_on_input_device(device):
    images, logits, masks = (batch.to(device) for batch in TEST_BATCH)
    fitted = RandomField(3).to(device).fit(*(batch.to(device) for batch in TRAIN_BATCH))
    assert compute_miou(masks, fitted(images, logits)) > UNARY_MIOU + 10
    fitted.hinge_loss(images, logits.requires_grad_(), masks).backward()
    assert logits.grad.device.type == fitted.model.full.grad.device.type == device.type


def test_stream_supports_reused_input_buffer():
    buffer, field = torch.empty(6, 20, 20), RandomField(6)
    pairs = ((torch.zeros(3, 20, 20), buffer.copy_(9 * row[:, None, None])) for row in torch.eye(6))
    assert [stage_labels["full"].unique().item() for stage_labels in field.stream(pairs)] == list(range(6))
