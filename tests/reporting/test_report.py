"""report.html, and the values that it shows."""

import copy
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pytest
import tifffile
import torch
from PIL import Image
from sklearn.metrics import jaccard_score

from jcas_torch import UNLABELLED, InputError
from jcas_torch.cli.console import print_scores
from jcas_torch.data import folder
from jcas_torch.inference.overlays import render_scribbles
from jcas_torch.metrics import mean_iou
from jcas_torch.reporting import boosting_diagnostics
from jcas_torch.reporting.evaluation import (
    DEFAULT_STAGES,
    Evaluation,
    compute_contributions,
    segment_dataset,
    segment_held_out_images,
)
from jcas_torch.reporting.html_report import find_background_label, rank_classes_by_iou, render_report
from jcas_torch.reporting.sampling import LabelledCrop
from tests.data.builders import save_image
from tests.reporting.page import ReportPage
from tests.scenes import make_scene, make_small_segmenter, write_dataset

CLASS_NAMES = "<script>alert(1)</script>", '" onclick="x', "</svg>{{ 7*7 }}&amp;"
STYLE_NAMES = "<marquee>", "west"


def render_page(model, splits, **options):
    evaluations = {name: Evaluation.from_dataset(model, dataset) for name, dataset in splits.items()[1:]}
    return ReportPage(
        render_report(
            model,
            splits,
            evaluations,
            segment_dataset(model, splits.test),
            {"unary": 3, "field": 1},
            **options,
        )
    )


@pytest.fixture(scope="module")
def splits(tmp_path_factory):
    """The masks are shifted, so that no score is 100."""
    root = tmp_path_factory.mktemp("data")
    write_dataset(root, 4, 2, 8, lambda mask: np.roll(mask, 1, 1), CLASS_NAMES)
    stems = sorted(path.stem for path in (root / "images").iterdir())
    (root / "styles.csv").write_text("\n".join(f"{stem},{STYLE_NAMES[int(stem[-1]) % 2]}" for stem in stems))
    return folder.load(root)


@pytest.fixture(scope="module")
def model(splits):
    """A model without strength validation, so that every potential is enabled."""
    return make_small_segmenter(field={"validate_strengths": False, "margin": None}).fit(
        splits.train, splits.val
    )


@pytest.fixture(scope="module")
def page(model, splits):
    return render_page(model, splits)


def test_report_is_self_contained_and_escapes_names(page):
    tags = [element for section in page.tags.values() for element in section]
    assert not {"script", "marquee", "onclick"} & {
        name for tag, attributes in tags for name in (tag, *attributes)
    }
    links = [value for _, attributes in tags for name, value in attributes.items() if name in ("src", "href")]
    assert all(link.startswith("data:") or link[1:] in page.tags for link in links)
    assert "url(" not in page.text[None]
    assert "@import" not in page.text[None]
    assert all(
        name in page.text[section_id]
        for name in CLASS_NAMES
        for section_id in ("classes", "scores", "confusion", "images", "styles")
    )
    assert all(name in page.text["styles"] for name in STYLE_NAMES)


def test_scores_and_ranking_match_evaluation(page, model, splits):
    evaluation = Evaluation.from_dataset(model, splits.test)
    row = " ".join(f"{stage['iou'][CLASS_NAMES[1]]:.1f}" for stage in evaluation.compute_scores().values())
    assert f"{CLASS_NAMES[1]} {row}" in page.text["scores"]
    mious = {
        stem: mean_iou(matrix)
        for stem, matrix in zip(splits.test.stems, evaluation.confusions["full"], strict=True)
    }
    ranked = sorted(mious, key=lambda stem: -mious[stem])
    for rank_title, rank in {"Best": 0, "Third best": 2, "Second worst": -2, "Worst": -1}.items():
        assert f"{rank_title} · {ranked[rank]} {mious[ranked[rank]]:.1f} mean IoU" in page.text["images"]
    assert len(page.decode_images("images")) == 18
    assert "total 4.0 s" in page.text["time"]


def render_page_for_confusion(matrix, model, splits):
    evaluations = {"test": Evaluation(dict.fromkeys(DEFAULT_STAGES, torch.tensor([matrix])), model.classes)}
    return ReportPage(
        render_report(model, splits, evaluations, segment_dataset(model, splits.test), {"unary": 1})
    )


def test_report_lists_classes_with_zero_recall(page, model, splits):
    missed_class_page = render_page_for_confusion([[90, 0, 0], [5, 0, 0], [5, 0, 0]], model, splits)
    assert f"Zero recall: {CLASS_NAMES[1]}, {CLASS_NAMES[2]}." in missed_class_page.text[None]
    assert "Zero recall" not in page.text[None]


def test_headline_shows_class_with_lowest_iou(model, splits):
    page = render_page_for_confusion([[99_000, 0, 0], [60, 20, 0], [20, 20, 900]], model, splits)
    headline = f"Weakest class: {CLASS_NAMES[1]} 20.0 IoU 25.0% recall 50.0% precision"
    assert headline in page.text[None]
    assert "99.9" not in page.text[None]
    rows = (
        f"{CLASS_NAMES[1]} 50.0 25.0 20.0 {CLASS_NAMES[2]} 100.0 95.7 95.7 {CLASS_NAMES[0]} 99.9 100.0 99.9"
    )
    assert page.text["classes"].endswith(rows)


@pytest.mark.parametrize("split", ["test", "val", "cross_validation"])
def test_area_error_and_its_range_come_only_from_full_test_masks(model, splits, split):
    dense_matrices = [[[90, 0, 0], [5, 5, 0], [0, 0, 0]], [[80, 10, 0], [0, 40, 0], [0, 0, 0]]]
    confusions = torch.tensor([*dense_matrices, [[1, 9, 0], [0, 1, 0], [0, 0, 1]]])
    evaluations = {split: Evaluation(dict.fromkeys(DEFAULT_STAGES, confusions), model.classes, [0, 1])}
    cases = segment_dataset(model, splits.test)
    text = ReportPage(render_report(model, splits, evaluations, cases, {"unary": 1}, 1)).text["classes"]
    assert ("area error" in text) == ("+10.0 −50.0 to +25.0" in text) == (split == "test")


def test_scribbled_images_are_not_dense(model, tmp_path):
    root = write_dataset(tmp_path, 1, test=2)
    _, mask = make_scene(9)
    mask[1:] = UNLABELLED
    save_image(mask, root / "masks/test0.png")
    assert Evaluation.from_dataset(model, folder.load(root).test, ["full"]).dense_indices == [1]


def test_class_labelled_in_one_image_is_not_scored(splits, capsys):
    pairs = [
        (image, mask.masked_fill((mask == 2) & (index > 0), UNLABELLED))
        for index, (image, mask) in enumerate(splits.train)
    ]
    model = make_small_segmenter()
    out_of_fold = model.fit_unary(model.prepare_training_examples(pairs), 0)
    model.fit_field(out_of_fold, 0)
    evaluation, images = Evaluation.from_held_out(model, out_of_fold)
    scores, unscored_name = evaluation.compute_scores(), model.classes[2]
    assert scores["full"]["not_scored"] == [unscored_name]
    assert list(scores["full"]["iou"]) == model.classes[:2]
    assert scores["full"]["miou"] == pytest.approx(np.mean(list(scores["full"]["iou"].values())))
    assert evaluation.confusions["full"].sum() == sum((mask < 2).sum() for _, mask in pairs)
    print_scores("cross_validation", scores, model.classes)
    assert capsys.readouterr().out.count("not scored") == len(DEFAULT_STAGES) + 1
    cases = segment_held_out_images(model, splits.train.stems, images, out_of_fold)
    page = ReportPage(render_report(model, splits, {"cross_validation": evaluation}, cases, {"unary": 1}, 1))
    assert f"Not scored: {unscored_name}." in page.text[None]
    assert f"Weakest class: {unscored_name}" not in page.text[None]
    assert f"{unscored_name} not scored" in page.text["scores"]


def test_ranking_puts_missed_class_first_and_absent_class_last():
    missed, detected, absent = rank_classes_by_iou(torch.tensor([[8, 2, 0], [0, 0, 0], [6, 0, 0]]))
    assert missed == (2, 0, None, 0)
    assert detected.label == 0
    assert absent == (1, 0, 0, None)


def test_background_is_detected_by_name_or_majority_of_class_zero():
    mostly_class_zero = [torch.tensor([[0, 0, 1]])]
    assert find_background_label(["cell", "_Background_"], mostly_class_zero) == 1
    assert find_background_label(["sound", "crack"], mostly_class_zero) == 0
    assert find_background_label(["sky", "sea"], [1 - mostly_class_zero[0]]) is None


def test_background_is_transparent_in_overlays(page):
    assert f"{CLASS_NAMES[0]} is transparent" in page.text["images"]
    _, *overlays = (np.array(overlay).astype(int) for overlay in page.decode_images("images")[:3])
    for overlay in overlays:
        saturation = np.ptp(overlay, axis=2)
        assert np.median(saturation) < 25
        assert np.quantile(saturation, 0.9) > 60


def test_contribution_equals_miou_loss_with_zeroed_weights(model, splits):
    model = copy.deepcopy(model)
    blocks = {potential.name: block for potential, block in model.field.model.get_potentials().iter_blocks()}
    # Large enough to remove small regions, so that disabling the potential changes labels.
    model.field.model.full.data[blocks["pairwise"]] = 300

    def compute_miou(model):
        ground_truth = torch.cat([mask.flatten() for _, mask in splits.test])
        pairs = zip(splits.test, splits.test.styles, strict=True)
        predictions = torch.cat([model(image[None], [style]).flatten() for (image, _), style in pairs])
        return 100 * jaccard_score(ground_truth, predictions, average="macro")

    contributions = compute_contributions(model, list(segment_dataset(model, splits.test)))
    assert list(contributions) == ["pairwise", "label_costs", "areas", "words", "colours"]
    assert abs(contributions["pairwise"].miou_loss) > 0.1
    for kind in ("pairwise", "colours"):
        ablated_model = copy.deepcopy(model)
        ablated_model.field.model.full.data[blocks[kind]] = 0
        assert contributions[kind].miou_loss == pytest.approx(
            compute_miou(model) - compute_miou(ablated_model), abs=1e-6
        )


def test_learning_curve_matches_truncated_booster_accuracy(page, model, splits):
    unary = model.unary.boosting
    images, (booster,) = list(boosting_diagnostics.encode_images(model, unary, splits.val)), unary.models
    (curve,) = boosting_diagnostics.compute_learning_curves(unary, images)
    assert curve.style_count == 2
    assert curve.rounds[-1] == 32
    for rounds, accuracy in zip(curve.rounds, curve.accuracies, strict=True):
        is_correct = [
            booster([encoded_image.words], slice(rounds))[0].blend_scores().argmax(0)
            == encoded_image.words.labels
            for encoded_image in images
        ]
        assert accuracy == pytest.approx(100 * torch.cat(is_correct).float().mean().item(), abs=0.2)
    lines = page.find_tags("curves", "polyline")
    assert [line["class"] for line in lines] == ["curve train", "curve val"]
    points = np.array([point.split(",") for line in lines for point in line["points"].split()], float)
    assert points.min() >= 0
    assert points.max() <= 100
    assert "4 training images 2 validation images" in page.text["curves"]


def test_named_styles_list_their_assigned_images(model, splits):
    unary = model.unary.boosting
    style_summaries = boosting_diagnostics.summarise_styles(
        model, unary, list(boosting_diagnostics.encode_images(model, unary, splits.train))
    )
    names_by_style = {style.name: sorted(image.name for image in style.images) for style in style_summaries}
    assert names_by_style == {STYLE_NAMES[0]: ["train0", "train2"], STYLE_NAMES[1]: ["train1", "train3"]}
    assert [style.image_fraction for style in style_summaries] == pytest.approx([0.5, 0.5])


def test_small_budget_samples_only_extremes_and_reports_count(model, splits):
    with patch.object(LabelledCrop, "from_dataset", wraps=LabelledCrop.from_dataset) as crop_spy:
        page = render_page(model, splits, pixel_budget=1)
    assert crop_spy.call_count == 4
    assert len(page.decode_images("images")) == 6
    assert "only the 2 shown above" in page.text["potentials"]
    assert "1 training image 1 validation image" in page.text["curves"]


def test_large_image_shows_most_labelled_tile(tmp_path):
    root = write_dataset(tmp_path, 3, test=1)
    image, mask = make_scene(9)
    save_image(np.tile(image, (5, 4, 1)), root / "images/test0.png")
    save_image(np.pad(mask, ((128, 0), (120, 0)), constant_values=UNLABELLED), root / "masks/test0.png")
    splits = folder.load(root)
    model = make_small_segmenter(tile=80).fit(splits.train)
    (case,) = segment_dataset(model, splits.test)
    assert case.mask.shape == (80, 80)
    assert (case.mask[48:, 40:].numpy() == mask).all()
    page = render_page(model, splits)
    assert "test0, one tile" in page.text["images"]


@pytest.mark.parametrize(("memory_gib", "expected_size"), [(8, (384, 480)), (2.1, (192, 240))])
def test_stored_case_is_subsampled_to_memory_budget(model, tmp_path, memory_gib, expected_size):
    root = write_dataset(tmp_path, 1, test=1)
    for directory, array in zip(("images", "masks"), make_scene(9, size=(384, 480)), strict=True):
        save_image(array, root / directory / "test0.png")
    model = copy.deepcopy(model)
    model.settings = model.settings.copy_with_overrides({"memory": memory_gib})
    (case,) = segment_dataset(model, folder.load(root).test)
    for maps in case.image, case.mask, *case.labels.values():
        assert maps.shape[-2:] == expected_size
        assert maps.untyped_storage().nbytes() == maps.nbytes


def test_dark_tile_bypasses_intensity_range_check(tmp_path):
    root = write_dataset(tmp_path, 3, test=1, names=())
    image, mask = make_scene(9)
    bright = np.tile(image, (2, 2, 1)).astype(np.float32) / 255
    tifffile.imwrite(root / "images/test0.tif", np.hstack([bright / 500, bright]), photometric="rgb")
    (root / "images/test0.png").unlink()
    save_image(np.hstack([np.tile(mask, (2, 2))] * 2), root / "masks/test0.png")
    splits = folder.load(root)
    model = make_small_segmenter(tile=80, relative=False).fit(splits.train)
    with pytest.raises(InputError, match="far from the model's scale"):
        model(splits.test[0][0][None, ..., :80])
    (case,) = segment_dataset(model, splits.test)
    assert case.image.shape == (3, 64, 80)
    assert case.image.max() < 0.01


def test_thin_scribble_is_rendered_opaque_and_dilated(splits):
    labels = torch.full((9, 9), UNLABELLED).index_fill_(0, torch.tensor(4), 1)
    overlay = np.array(render_scribbles(Image.new("L", (9, 9), 70), labels, splits.legend))
    assert (overlay[3:6] == splits.legend.colours[1]).all()
    assert (overlay[:3] == 70).all()


def test_model_without_boosting_has_no_curves_or_styles(splits):
    page = render_page(make_small_segmenter("jcas").fit(splits.train), splits)
    assert "not boosted" in page.text["curves"]
    assert "no styles" in page.text["styles"]
    assert "pairwise" in page.text["potentials"]
    assert len(page.decode_images("images")) == 18


def test_held_out_cases_use_out_of_fold_logits(splits):
    model = make_small_segmenter()
    out_of_fold = model.fit_unary(model.prepare_training_examples(splits.train), 0)
    model.fit_field(out_of_fold, 0)
    # Make the fold models' logits differ from those of the final model.
    out_of_fold = replace(
        out_of_fold, models={key: copy.deepcopy(unary) for key, unary in out_of_fold.models.items()}
    )
    for unary in out_of_fold.models.values():
        unary.register_forward_hook(lambda module, inputs, logits: logits.roll(1, 0))
    evaluation, images = Evaluation.from_held_out(model, out_of_fold)
    held_out_cases = segment_held_out_images(model, splits.train.stems, images, out_of_fold)
    for case, stem, matrix in zip(
        held_out_cases, splits.train.stems, evaluation.confusions["full"], strict=True
    ):
        assert case.name == stem
        assert (case.mask == case.labels["full"]).sum() == matrix.trace()


def test_report_sections_match_across_devices(page, model, splits, device):
    device_page = render_page(copy.deepcopy(model).to(device), splits)
    assert device_page.text["styles"] == page.text["styles"]
    assert len(device_page.decode_images("images")) == 18
