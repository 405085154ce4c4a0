"""The papers' experiments, on synthetic data in the published directory layouts."""

import shutil

import pytest
import torch
from hydra.utils import get_method

from jcas_torch.cli.experiments.pretrained_styles import PretrainedStyleVariant
from jcas_torch.cli.train.command import TARGET_ALIASES
from jcas_torch.data.benchmarks import graz02
from jcas_torch.data.benchmarks.download import get_cache_directory
from jcas_torch.features.backbone import Backbone
from jcas_torch.unary.stypboost.styles.model import infer_style_from_labels
from tests.cli.commands import (
    assert_input_error,
    assert_success,
    make_small_model_arguments,
    read_json,
    run_command,
)
from tests.data.builders import make_palette_image, save_image
from tests.scenes import make_scene, make_small_segmenter, write_dataset


def read_results_table(output_directory):
    rows = read_json(output_directory / "table.json")
    # These classes differ only in colour, which the published JCaS model does not use.
    default_rows = [row for name, row in rows.items() if not name.startswith("published")]
    assert all(50 < row["accuracy"] <= 100 and 0 < row["miou"] <= 100 for row in default_rows)
    return rows


def test_jcas_graz02_writes_table_from_cached_archives(tmp_path, output_directory, monkeypatch):
    for label, category in enumerate(graz02.CLASS_NAMES, 1):
        archive_root = tmp_path / category
        for split, seeds in {"train": (0, 1, 2), "test": (3,)}.items():
            for seed in seeds:
                image, mask = make_scene(10 * label + seed, (0, label), (48, 64))
                save_image(image, archive_root / category / f"{category}_{seed}.image.png")
                palette_mask = make_palette_image(mask > 0, [(0, 0, 0), graz02.VISIBLE_COLOUR])
                save_image(palette_mask, archive_root / category / f"{category}_{seed}.mask.0.png")
            (archive_root / f"{category}_{split}.txt").write_text(
                "\n".join(f"{category}_{seed}" for seed in seeds)
            )
        shutil.make_archive(get_cache_directory("graz02") / f"ig02-v1.0-{category}", "zip", archive_root)
    # The archives are already in the cache, where an offline user would copy them.
    monkeypatch.setattr("jcas_torch.data.benchmarks.download._download_archive", lambda *_: None)
    stdout = assert_success(
        run_command(
            "train",
            "experiment=jcas_graz02",
            f"output={output_directory}",
            *make_small_model_arguments("jcas"),
        )
    )
    rows = read_results_table(output_directory)
    assert list(rows) == ["unary", "bottom_up", "separate", "joint", "published_bottom_up", "published"]
    assert list(rows["joint"]["iou"]) == ["background", "bike", "car", "person"]
    assert rows["joint"] == read_json(output_directory / "metrics.json")["test"]["full"]
    assert rows["published"] != rows["joint"]
    assert f"{rows['published']['miou']:.1f}" in stdout.strip().splitlines()[-1]


@pytest.fixture(scope="module")
def stypboost_arguments(tmp_path_factory):
    root = write_dataset(tmp_path_factory.mktemp("scenes"), 8, 2, 2)
    return f"dataset.root={root}", *make_small_model_arguments("stypboost"), "model.unary.styles.betas=[0.1]"


@pytest.mark.usefixtures("untrained_backbones")
@pytest.mark.usefixtures("few_scene_rounds")
def test_stypboost_corel_writes_table_and_curves(stypboost_arguments, output_directory):
    arguments = *stypboost_arguments, "table.backbone.name=test_vit", "table.backbone.patches=12"
    assert_success(
        run_command("train", "experiment=stypboost_corel", f"output={output_directory}", *arguments)
    )
    crf_rows = [
        row + suffix
        for row in ("denseboost", "styp2", "cascade", "latent", "pretrained")
        for suffix in ("", "_crf")
    ]
    assert read_results_table(output_directory).keys() == {
        *crf_rows,
        "denseboost_x2",
        "styp3",
        "styp4",
        "published",
    }
    assert (output_directory / "curves.png").exists()


def test_stypboost_corel_rejects_unknown_backbone_before_training(stypboost_arguments, output_directory):
    arguments = *stypboost_arguments, "table.backbone.name=missing"
    result = run_command("train", "experiment=stypboost_corel", f"output={output_directory}", *arguments)
    assert "backbone.name" in assert_input_error(result)
    assert not (output_directory / "model.safetensors").exists()


@pytest.mark.usefixtures("untrained_backbones")
def test_pretrained_variant_takes_style_from_backbone():
    scenes = [make_scene(seed, (2 * (seed % 2), 1)) for seed in range(8)]
    data = [(torch.tensor(image).permute(2, 0, 1), torch.tensor(mask).long()) for image, mask in scenes]
    model = make_small_segmenter("stypboost", unary={"styles": {"counts": [2], "betas": [0.0]}})
    training = model.prepare_training_examples(data[:6])
    model.fit_unary(training, seed=0)
    variant = PretrainedStyleVariant(model.unary, Backbone(name="test_vit", patches=12), training)
    test = model.build_examples(data[6:])
    label_model = model.unary.models[0].styles.labels.log_theta
    styles = [infer_style_from_labels(example.mask, label_model) for example in test]
    assert sorted(styles) == [0, 1]
    assert [variant.compute_priors(example.features)[0].argmax() for example in test] == styles

    def compute_accuracies():
        return [(variant(example.features).argmax(0) == example.mask).float().mean() for example in test]

    assert min(compute_accuracies()) > 0.8
    # A probe that is certain of the wrong style must override the boosted scene classifier.
    variant.weights = [-100 * weights for weights in variant.weights]
    assert max(compute_accuracies()) < 0.5


def test_stypboost_cracks_writes_table(stypboost_arguments, output_directory):
    stdout = assert_success(
        run_command(
            "train", "experiment=stypboost_cracks", f"output={output_directory}", *stypboost_arguments
        )
    )
    assert list(read_results_table(output_directory)) == [
        "denseboost",
        "styp2",
        "styp3",
        "styp4",
        "published",
    ]
    assert "precision" in stdout


def test_experiment_error_names_missing_split(dataset_directory, output_directory):
    result = run_command(
        "train",
        "experiment=stypboost_corel",
        f"dataset.root={dataset_directory}",
        f"output={output_directory}",
    )
    assert "val.txt" in assert_input_error(result)


@pytest.mark.parametrize("target", TARGET_ALIASES.values())
def test_target_alias_names_existing_function(target):
    assert callable(get_method(target))


def test_user_config_with_released_targets_runs(dataset_directory, tmp_path, output_directory):
    (config_path := tmp_path / "my_conf/experiment/mine.yaml").parent.mkdir(parents=True)
    config_path.write_text(
        "# @package _global_\n"
        "defaults: [override /dataset: corel]\n"
        "dataset: {_target_: jcas_torch.data.corel.load}\n"
        "table: {_target_: jcas_torch.cli.experiments.stypboost.scenes, published: {}}\n"
    )
    arguments = "experiment=mine", f"dataset.root={dataset_directory}", f"output={output_directory}"
    result = run_command("train", "--config-dir", tmp_path / "my_conf", *arguments)
    # The experiment's function raises this error, after the dataset's function has returned.
    assert "this experiment needs a val split" in assert_input_error(result)
