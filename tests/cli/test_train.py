"""End-to-end tests of train.py and infer.py on synthetic datasets."""

import shlex
from types import SimpleNamespace

import numpy as np
import pytest
from sklearn.metrics import accuracy_score, jaccard_score
from torch.nn.functional import avg_pool2d

from jcas_torch import Segmenter, presets
from jcas_torch.features.backbone import Backbone
from tests.cli.commands import (
    assert_input_error,
    assert_success,
    read_json,
    read_summary,
    run_command,
    run_infer_command,
    run_train_command,
)
from tests.data.builders import CLASS_COLOURS, make_palette_image, save_image
from tests.reporting.page import ReportPage
from tests.scenes import make_scene, read_image_array, write_dataset


def test_training_writes_three_files_and_scores_three_stages(run_directory):
    assert {path.name for path in run_directory.iterdir()} == {
        "model.safetensors",
        "metrics.json",
        "report.html",
    }
    metrics = read_json(run_directory / "metrics.json")
    assert list(metrics) == ["test", "seconds"]
    assert metrics["seconds"]["total"] > 0
    assert list(metrics["test"]) == ["unary", "bottom_up", "full"]
    assert list(metrics["test"]["full"]["iou"]) == ["lawn", "brick", "pond"]
    assert metrics["test"]["full"]["miou"] > 70


def test_report_includes_unary_component_scores(run_directory):
    assert (
        "class pixels boosting unary bottom_up full"
        in ReportPage((run_directory / "report.html").read_bytes()).text["scores"]
    )


def test_metrics_match_scores_of_written_masks(tmp_path, output_directory):
    def corrupt_mask(mask):
        """Shift `mask` by one column and unlabel its top three rows, so that no score is trivially 100."""
        return np.vstack([np.full_like(mask[:3], 255), np.roll(mask, 1, 1)[3:]])

    root = write_dataset(tmp_path / "data", val=2, encode_mask=corrupt_mask)
    model_directory = tmp_path / "model"
    assert_success(run_train_command(root, model_directory))
    assert_success(run_infer_command(model_directory, root / "images", output_directory))
    for split in ("val", "test"):
        expected, actual = (
            np.concatenate(
                [read_image_array(directory / f"masks/{split}{index}.png").ravel() for index in range(2)]
            )
            for directory in (root, output_directory)
        )
        expected, actual = expected[expected != 255], actual[expected != 255]
        full_scores = read_json(model_directory / "metrics.json")[split]["full"]
        assert full_scores["accuracy"] == pytest.approx(100 * accuracy_score(expected, actual), abs=1e-9)
        assert full_scores["miou"] == pytest.approx(
            100 * jaccard_score(expected, actual, average="macro"), abs=1e-9
        )
        assert full_scores["miou"] < 100


@pytest.mark.parametrize(
    ("encode_mask", "mode"),
    [
        (lambda mask: np.uint8([3, 7, 20])[mask], None),
        (lambda mask: np.uint8([0, 128, 255])[mask], "L"),
        (lambda mask: np.uint16([0, 300, 4000])[mask], None),
        (lambda mask: CLASS_COLOURS[1:][mask], "RGB"),
        (lambda mask: make_palette_image(mask + 1), "RGB"),
    ],
    ids=["non-consecutive", "greyscale", "16-bit", "colours", "palette"],
)
def test_output_masks_use_training_mask_encoding(tmp_path, output_directory, encode_mask, mode):
    root = write_dataset(tmp_path / "data", 2, encode_mask=encode_mask, names=())
    model_directory = tmp_path / "model"
    assert_success(run_train_command(root, model_directory))
    (root / "images/train0.png").unlink()
    (root / "images/train1.png").unlink()
    assert_success(
        run_infer_command(model_directory, root / "images", output_directory, f"masks={root / 'masks'}")
    )
    expected, actual = (
        read_image_array(directory / "masks/test1.png", mode) for directory in (root, output_directory)
    )
    assert actual.shape == expected.shape
    assert (actual == expected).mean() > 0.8
    assert (
        read_json(output_directory / "metrics.json")["test"]["full"]
        == read_json(model_directory / "metrics.json")["test"]["full"]
    )


def test_model_file_is_deterministic_given_seed(run_directory, dataset_copy, tmp_path):
    for seed in (0, 1):
        assert_success(run_train_command(dataset_copy, tmp_path / str(seed), f"seed={seed}"))
    same_seed_path, other_seed_path = (tmp_path / seed / "model.safetensors" for seed in "01")
    assert same_seed_path.read_bytes() == (run_directory / "model.safetensors").read_bytes()
    same_seed_state, other_seed_state = (
        Segmenter.load(path).unary.state_dict() for path in (same_seed_path, other_seed_path)
    )
    assert not all(same_seed_state[name].equal(other_seed_state[name]) for name in same_seed_state)


@pytest.mark.parametrize("learner", presets.load_config_group("learner"))
@pytest.mark.parametrize("model", presets.load_config_group("model"))
@pytest.mark.usefixtures("few_scene_rounds")
def test_every_model_trains_with_every_learner(
    dataset_directory, output_directory, model, learner, monkeypatch
):
    # Stub the pretrained features with mean colours, to avoid a download.
    monkeypatch.setattr("jcas_torch.features.patches.load_network", lambda *_: SimpleNamespace(fingerprint=1))
    monkeypatch.setattr(Backbone, "__call__", lambda _, images: avg_pool2d(images, 4).movedim(1, -1).half())
    assert_success(run_train_command(dataset_directory, output_directory, f"learner={learner}", model=model))
    settings = Segmenter.load(output_directory / "model.safetensors").settings
    assert settings.field.learner.kind == learner
    assert settings.field.sites == presets.load_preset(model).field.sites
    assert read_json(output_directory / "metrics.json")["test"]["full"]["accuracy"] > 70


@pytest.mark.parametrize(("image_count", "split"), [(3, "cross_validation"), (1, "train")])
def test_training_without_split_lists_scores_training_images(tmp_path, output_directory, image_count, split):
    root = write_dataset(tmp_path / "data", image_count, test=0)
    scores = []
    for _ in range(2):
        assert_success(run_train_command(root, output_directory))
        scores.append(read_json(output_directory / "metrics.json")[split])
    assert scores[0] == scores[1]
    assert scores[0]["full"]["accuracy"] > 70
    page = ReportPage((output_directory / "report.html").read_bytes())
    assert "has trained on" in page.text[None]
    assert len(page.decode_images("images")) == 3 * image_count


def test_unlabelled_test_split_is_rejected(dataset_copy, output_directory):
    save_image(np.full_like(make_scene(0)[1], 255), dataset_copy / "masks/test0.png")
    (dataset_copy / "test.txt").write_text("test0")
    assert "nothing is labelled in the test images" in assert_input_error(
        run_train_command(dataset_copy, output_directory)
    )
    assert not output_directory.exists()


def test_printed_infer_command_succeeds(dataset_directory, tmp_path):
    stdout = assert_success(
        run_train_command(dataset_directory, "it's [1], café $HOME ${seed}")
    ).splitlines()[-1]
    python, script, *arguments = shlex.split(stdout.replace("YOUR_IMAGES", str(dataset_directory / "images")))
    assert (python, script) == ("python", "infer.py")
    assert_success(run_command("infer", *arguments))
    assert len(list((tmp_path / "segmented/masks").iterdir())) == 6


def test_names_are_escaped_in_html_console_and_csv(tmp_path, output_directory):
    names = ("<script>alert(1)</script>", '=1+1, "é" onclick="x', "[bold]{{ 7*7 }}[/]")
    root, model_directory = write_dataset(tmp_path / "data", 2, test=1, names=names), tmp_path / "model"
    for directory in (root / "images", root / "masks"):
        (directory / "test0.png").rename(directory / "@<marquee>.png")
    (root / "test.txt").write_text("@<marquee>")
    stdout = assert_success(run_train_command(root, model_directory))
    text = ReportPage((model_directory / "report.html").read_bytes()).text["images"]
    assert all(name in text and name in stdout for name in names)
    assert "@<marquee>" in text
    assert_success(run_infer_command(model_directory, root / "images/@<marquee>.png", output_directory))
    rows = read_summary(output_directory)
    assert {row["class"] for row in rows} == {names[0], f"'{names[1]}", names[2]}
    assert {row["image"] for row in rows} == {"'@<marquee>.png"}


def test_scribble_scores_print_warning(dataset_directory, tmp_path, output_directory):
    scribble_directory = write_dataset(
        tmp_path / "strokes", encode_mask=lambda mask: np.where(np.arange(len(mask))[:, None] % 8, 255, mask)
    )
    assert "inspect the overlays" in assert_success(run_train_command(scribble_directory, output_directory))
    assert "inspect the overlays" not in assert_success(
        run_train_command(dataset_directory, tmp_path / "whole")
    )
