"""Smoke tests on subsets of the real datasets. They detect a broken stage, and are not benchmarks."""

from dataclasses import replace
from importlib import import_module

import pytest
import torch

from jcas_torch import UNLABELLED
from jcas_torch.data.dataset import SegmentationDataset
from tests.cli.commands import assert_success, read_json, run_command, run_infer_command

STRIDE_BY_DATASET = {"camvid": 3, "cracks": 3}
"""Thin classes would otherwise select a finer grid than so few boosting rounds can fit."""


def subsample_splits(splits, image_count, stem_prefixes):
    """Split `image_count` evenly spaced training images matching `stem_prefixes` into train and test sets."""
    pairs = [pair for pair in splits.train.samples if pair.stem.startswith(stem_prefixes)]
    pairs = [pairs[index] for index in torch.linspace(0, len(pairs) - 1, image_count).long()]
    train, test = [pair for index, pair in enumerate(pairs) if index % 3 != 1], pairs[1::3]
    return replace(
        splits,
        train=SegmentationDataset(train, splits.legend),
        val=None,
        test=SegmentationDataset(test, splits.legend),
    )


def compute_constant_baseline_miou(data):
    """Return the highest mIoU of a constant prediction on `data`."""
    true_labels = torch.cat([mask.flatten() for _, mask in data])
    pixel_counts = true_labels[true_labels != UNLABELLED].bincount()
    return 100 * pixel_counts.max() / pixel_counts.sum() / pixel_counts.count_nonzero()


@pytest.mark.parametrize(
    ("name", "dataset", "image_count", "stem_prefixes", "accuracy", "miou"),
    [
        ("graz02", "graz02", 9, "", 88, 51),
        ("corel", "corel", 15, "", 66, 42),
        ("msrc21", "msrc21", 12, ("1_", "2_"), 90, 60),
        ("camvid", "camvid", 9, "", 70, 28),
        ("cracks", "folder", 6, "", 90, 51),
    ],
)
def test_short_training_run_exceeds_score_thresholds(
    shared_data, tmp_path, monkeypatch, name, dataset, image_count, stem_prefixes, accuracy, miou
):
    loader = import_module(
        f"jcas_torch.data.{dataset}" if dataset == "folder" else f"jcas_torch.data.benchmarks.{dataset}"
    )
    splits = subsample_splits(loader.load(shared_data / name), image_count, stem_prefixes)
    monkeypatch.setattr(loader, "load", lambda **_: splits)
    fast_overrides = (
        "model.unary.booster.rounds=96",
        "model.unary.mirror=0",
        f"model.unary.stride={STRIDE_BY_DATASET.get(name, 'null')}",
    )
    assert_success(run_command("train", f"dataset={dataset}", f"output={tmp_path}", *fast_overrides))
    scores = read_json(tmp_path / "metrics.json")["test"]
    assert miou > compute_constant_baseline_miou(splits.test) + 3, "`miou` must exceed the constant baseline"
    for stage in "unary", "full":
        assert scores[stage]["accuracy"] > accuracy, stage
        assert scores[stage]["miou"] > miou, (stage, scores[stage]["iou"])
    assert_success(run_infer_command(tmp_path, splits.test.samples[0].image_path, tmp_path / "segmented"))
    assert len(list((tmp_path / "segmented/masks").iterdir())) == 1
