"""Test mIoU after training on scribbles, a few masks, both, or all masks, compared with baseline tools.

python benchmarks/accuracy.py DATA [--sets vnc] [--budgets few] [--methods hybrid forest] [--seed 0 1 2]
"""

import argparse
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from itertools import product
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from convpaint import ConvpaintBaseline
from forest import ForestBaseline
from inputs import load_dataset, select_evenly_spaced
from PIL import Image
from pretrained import ProbeBaseline
from shifts import shift_image
from strokes import simulate_scribbles
from torch import Tensor
from unet import UNet

from jcas_torch import Segmenter
from jcas_torch.data.dataset import SegmentationDataset
from jcas_torch.inference.overlays import render_greyscale, render_overlay
from jcas_torch.io.legend import Legend
from jcas_torch.metrics import confusion, mean_iou
from jcas_torch.utils.sequences import LazySequence

DOMAIN_DATASETS = "vnc", "chase", "uhcs", "dubai", "dsb2018", "magnetic_tile", "monuseg"
"""Each has a directory `few`, with lists of five training and six test images, and scribbles for the five."""

PHOTO_DATASETS = "corel", "msrc21", "camvid", "graz02", "cracks"
"""Their `few` budget is ten evenly spaced images (forty for MSRC-21), with simulated scribbles."""

LABEL_BUDGETS = "scribbles", "few", "mixed", "all"

MIXED_MASK_COUNT = 2
"""The `mixed` budget is the scribbles, and the full masks of this many other training images."""

ImageMaskPairs = Sequence[tuple[Tensor, Tensor]]
PredictFunction = Callable[[Tensor], Tensor]


class AccuracyTask(NamedTuple):
    train: ImageMaskPairs
    validation: ImageMaskPairs | None
    test: ImageMaskPairs
    legend: Legend


class PresetModel:
    def __init__(self, name: str, task: AccuracyTask, seed: int) -> None:
        self.model = Segmenter.preset(name).fit(task.train, task.validation, seed=seed)

    def __call__(self, image: Tensor) -> Tensor:
        return self.model(image[None])[0]

    def predict_with_and_without_field(self, image: Tensor) -> list[Tensor]:
        (prediction,) = self.model.stream_predictions(
            [self.model.prepare_request(image)], stages=("full", "unary")
        )
        return [labels.long() for labels in prediction.labels.values()]


def fit_baseline(baseline_class: Callable, task: AccuracyTask, seed: int) -> PredictFunction:
    def to_rgb_array(image: Tensor) -> np.ndarray:
        return image.expand(3, -1, -1).mul(255).round().byte().permute(1, 2, 0).numpy()

    model = baseline_class(
        LazySequence(lambda pair: (to_rgb_array(pair[0]), pair[1].byte().numpy()), task.train)
    )
    return lambda image: torch.from_numpy(model(to_rgb_array(image))).long()


PRESET_METHODS = {name: partial(PresetModel, name) for name in ("hybrid", "dino", "jcas", "stypboost")}
BASELINE_METHODS = {
    "forest": partial(fit_baseline, ForestBaseline),
    "convpaint_vgg": partial(fit_baseline, partial(ConvpaintBaseline, "vgg")),
    "convpaint_dino": partial(fit_baseline, partial(ConvpaintBaseline, "dinov2")),
    "unet": partial(fit_baseline, UNet),
    "probe": partial(fit_baseline, ProbeBaseline),
}


def load_task(data_directory: Path, name: str, budget: str) -> AccuracyTask:
    splits, few_directory = load_dataset(data_directory, name), data_directory / name / "few"
    if budget == "all":
        return AccuracyTask(splits.train, splits.val, splits.test, splits.legend)
    if name in DOMAIN_DATASETS:
        train = _select_listed_images(splits.train, few_directory / "train.txt")
        test = _select_listed_images(splits.test, few_directory / "test.txt")
        # Scribble labels start at 1. Subtracting 1 in uint8 wraps 0 to `UNLABELLED`.
        scribble_arrays = (
            np.array(Image.open(few_directory / "strokes" / f"{stem}.png"), np.uint8) - 1
            for stem in train.stems
        )
        scribbles = (torch.from_numpy(array).long() for array in scribble_arrays)
    else:
        train = SegmentationDataset(
            select_evenly_spaced(splits.train, 40 if name == "msrc21" else 10), splits.legend
        )
        test, rng = splits.test, np.random.default_rng(0)
        scribbles = (simulate_scribbles(mask, rng) for _, mask in train)
    if budget == "few":
        return AccuracyTask(train, None, test, splits.legend)
    pairs = [(image, mask) for (image, _), mask in zip(train, scribbles, strict=True)]
    if budget == "mixed":
        other_samples = [sample for sample in splits.train.samples if sample.stem not in train.stems]
        other_images = SegmentationDataset(other_samples, splits.legend)
        pairs += SegmentationDataset(select_evenly_spaced(other_images, MIXED_MASK_COUNT), splits.legend)
    return AccuracyTask(pairs, None, test, splits.legend)


def _select_listed_images(split: SegmentationDataset, list_file: Path) -> SegmentationDataset:
    stems = list_file.read_text().split()
    return SegmentationDataset([pair for pair in split.samples if pair.stem in stems], split.legend)


class AccuracyResult(NamedTuple):
    miou: float
    field_gain: float
    """The field's mIoU gain over the unary. It is zero for a baseline."""
    shift_loss: float
    """The mIoU that is lost if each test image gets one of the photometric shifts. NaN for photographs."""
    training_seconds: float
    seconds_per_image: float
    """CPU seconds per test image."""
    area_errors: list[float]
    """The signed error in each class's total area, in percent."""


def evaluate_method(
    fit: Callable[[], PredictFunction], task: AccuracyTask, overlay_directory: Path | None, with_shifts: bool
) -> AccuracyResult:
    start = time.process_time()
    predict = fit()
    training_end, matrices = time.process_time(), []
    for index, (image, mask) in enumerate(task.test):
        predictions = (
            predict.predict_with_and_without_field(image)
            if isinstance(predict, PresetModel)
            else [predict(image)] * 2
        )
        matrices.append(
            torch.stack([confusion(mask, labels, len(task.legend.names)) for labels in predictions])
        )
        if overlay_directory:
            overlay_directory.mkdir(parents=True, exist_ok=True)
            render_overlay(render_greyscale(image), predictions[0], task.legend).save(
                overlay_directory / f"{index}.jpg"
            )
    (full, unary), seconds_per_image = sum(matrices), (time.process_time() - training_end) / len(matrices)
    shifted_matrices = (
        confusion(mask, predict(shift_image(image, index)), len(full))
        for index, (image, mask) in enumerate(task.test)
    )
    return AccuracyResult(
        mean_iou(full),
        mean_iou(full) - mean_iou(unary),
        mean_iou(full) - mean_iou(sum(shifted_matrices)) if with_shifts else np.nan,
        training_end - start,
        seconds_per_image,
        (100 * (full.sum(0) / full.sum(1) - 1)).tolist(),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path, help="a directory with a subdirectory for each dataset")
    parser.add_argument(
        "--sets", nargs="+", choices=DOMAIN_DATASETS + PHOTO_DATASETS, default=DOMAIN_DATASETS
    )
    parser.add_argument("--budgets", nargs="+", choices=LABEL_BUDGETS, default=LABEL_BUDGETS[:2])
    parser.add_argument(
        "--methods",
        nargs="+",
        choices=PRESET_METHODS | BASELINE_METHODS,
        default=["hybrid", "dino", "forest"],
    )
    parser.add_argument("--seed", nargs="+", type=int, default=[0], help="seeds for the jcas-torch presets")
    parser.add_argument("--masks", type=Path, help="a directory for overlays of the predicted masks")
    arguments = parser.parse_args()

    result_columns = "seed  mIoU  field  shift loss  train s  s an image  area errors %"
    print(f"{'set':15}{'labels':11}{'method':16}{result_columns}")
    scores = defaultdict(list)
    for name, budget in product(arguments.sets, arguments.budgets):
        task = load_task(arguments.data, name, budget)
        for method in arguments.methods:
            for seed in arguments.seed if method in PRESET_METHODS else [0]:
                overlay_directory = arguments.masks and arguments.masks / name / budget / method / str(seed)
                fit = partial((PRESET_METHODS | BASELINE_METHODS)[method], task, seed)
                result = evaluate_method(fit, task, overlay_directory, with_shifts=name in DOMAIN_DATASETS)
                formatted_result = "{:4}{:6.1f}{:7.1f}{:12.1f}{:9.0f}{:12.2f}  ".format(seed, *result)
                formatted_result += " ".join(f"{error:+.0f}" for error in result.area_errors)
                print(f"{name:15}{budget:11}{method:16}{formatted_result}", flush=True)
                scores[budget, method].append(result[:3])
    for (budget, method), method_scores in scores.items():
        print(
            f"{'mean':15}{budget:11}{method:16}"
            + "{:10.1f}{:7.1f}{:12.1f}".format(*np.mean(method_scores, 0))
        )


if __name__ == "__main__":
    main()
