"""Simulated runs of jcas-check, and the ranking of summary.csv, for models that are trained on scribbles.

python benchmarks/point_check.py DATA [--sets vnc] [--split validation] [--points 200] [--cache DIRECTORY]

The sets' masks answer the points. Tune settings with `--split validation`, which takes the training images
that have no scribbles. Efficiency is the variance of plain point counting over the mean squared error.
"""

import argparse
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from accuracy import load_task
from inputs import load_dataset
from scipy.stats import spearmanr

from jcas_torch import UNLABELLED, Segmenter
from jcas_torch.data.results.summary import ImageSummary
from jcas_torch.metrics import confusion, mean_iou
from jcas_torch.point_check.estimator import OUTSIDE, count_answers, estimate_fractions
from jcas_torch.point_check.strata import Stratification

FEW_LABEL_DATASETS = "vnc", "chase", "uhcs", "dubai", "dsb2018", "magnetic_tile", "monuseg"

MAX_VALIDATION_IMAGES = 12

RARE_CLASS_FRACTION = 0.01


class SegmentedImage(NamedTuple):
    mask: np.ndarray
    labels: np.ndarray
    scores: list[float]
    """The mean confidence, the expected mIoU and the stability."""


class ClassResult(NamedTuple):
    fraction: float
    coverage: float
    efficiency: float
    mask_error: float
    """The relative error of the class's area in the predicted masks."""
    check_error: float
    """The median relative error of the checks."""
    interval_width: float
    """The median width, relative to that of the normal interval of plain point counting."""


def segment_images(data_directory: Path, name: str, split: str) -> Iterator[SegmentedImage]:
    task = load_task(data_directory, name, "scribbles")
    model, pairs = Segmenter.preset().fit(task.train), task.test
    if split == "validation":
        training = load_dataset(data_directory, name).train
        scribbled_stems = (data_directory / name / "few/train.txt").read_text().split()
        indices = [index for index, stem in enumerate(training.stems) if stem not in scribbled_stems]
        pairs = [training[index] for index in indices[:MAX_VALIDATION_IMAGES]]
    for image, mask in pairs:
        (prediction,) = model.stream_predictions([model.prepare_request(image)], detail="confidence")
        labels = prediction.labels["full"]
        summary = ImageSummary.from_labels("", labels, prediction.confidence)
        scores = [1 - summary.uncertainty, summary.expected_miou, summary.stability]
        yield SegmentedImage(mask.byte().numpy(), labels.numpy(), scores)


def load_images(arguments: argparse.Namespace, name: str) -> list[SegmentedImage]:
    """Return the segmented images of the set `name`, from the cache if it has them."""
    cache_path = arguments.cache and arguments.cache / f"{name}-{arguments.split}.npz"
    if cache_path and cache_path.exists():
        arrays = list(np.load(cache_path).values())
        return list(map(SegmentedImage, arrays[0::3], arrays[1::3], arrays[2::3]))
    images = list(segment_images(arguments.data, name, arguments.split))
    if cache_path:
        cache_path.parent.mkdir(parents=True, exist_ok=True)
        np.savez_compressed(cache_path, *(array for image in images for array in image))
    return images


def simulate_checks(
    images: Sequence[SegmentedImage], matrix: np.ndarray, point_count: int, check_count: int
) -> dict[int, ClassResult]:
    """Return the result of each class that occurs in `images`, whose confusion matrix is `matrix`."""
    class_count = len(matrix)
    strata = Stratification([image.labels.view for image in images], class_count, point_count)
    pixel_strata = np.concatenate([strata.read_strata(block).ravel() for block in strata.blocks])
    true_labels = np.concatenate(
        [images[block.image_index].mask[block.tile.core].ravel() for block in strata.blocks]
    )
    answers = np.where(true_labels == UNLABELLED, OUTSIDE, true_labels.astype(np.int16))
    answers_by_rank = answers[pixel_strata.argsort(kind="stable")]
    first_ranks, estimates = strata.sizes.cumsum() - strata.sizes, []
    for seed in range(check_count):
        point_strata, ranks = strata.draw_ranks(point_count, np.random.default_rng(seed))
        point_answers = answers_by_rank[first_ranks[point_strata] + ranks]
        counts = count_answers(point_strata, point_answers, len(strata.sizes), class_count)
        estimates.append(estimate_fractions(strata.sizes, counts))
    # Plain point counting also loses the points that fall on unlabelled pixels.
    plain_count, results = point_count * matrix.sum() / len(answers), {}
    for label in matrix.sum(1).nonzero()[0].tolist():
        fractions, lower, upper = np.array(estimates)[..., label].T
        fraction = matrix[label].sum() / matrix.sum()
        plain_variance = fraction * (1 - fraction) / plain_count
        results[label] = ClassResult(
            fraction,
            np.mean((lower <= fraction) & (fraction <= upper)),
            plain_variance / np.mean((fractions - fraction) ** 2),
            abs(matrix[:, label].sum() / matrix[label].sum() - 1),
            np.median(abs(fractions / fraction - 1)),
            np.median(upper - lower) / (2 * 1.96 * plain_variance**0.5),
        )
    return results


def correlate_scores(images: Sequence[SegmentedImage], matrices: Sequence[torch.Tensor]) -> list[float]:
    """Return the Spearman correlation of the true mIoU with each score."""
    true_mious = list(map(mean_iou, matrices))
    return [
        spearmanr(scores, true_mious).statistic for scores in np.transpose([image.scores for image in images])
    ]


def print_totals(title: str, results: Sequence[ClassResult]) -> None:
    if results:
        medians = ClassResult(*np.median(results, 0))
        lowest_coverage = min(result.coverage for result in results)
        print(
            f"{title}: {len(results)} classes, lowest coverage {lowest_coverage:.1%}; "
            f"medians: coverage {medians.coverage:.1%}, efficiency {medians.efficiency:.2f}, "
            f"mask error {medians.mask_error:.1%}, check error {medians.check_error:.1%}, "
            f"width {medians.interval_width:.2f}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path, help="a directory with a subdirectory for each dataset")
    parser.add_argument("--sets", nargs="+", choices=FEW_LABEL_DATASETS, default=FEW_LABEL_DATASETS)
    parser.add_argument("--split", choices=["validation", "test"], default="test")
    parser.add_argument("--points", type=int, default=200, help="the number of points in a check")
    parser.add_argument("--checks", type=int, default=500, help="the number of simulated checks of each set")
    parser.add_argument("--cache", type=Path, help="a directory that keeps the predictions between runs")
    arguments = parser.parse_args()

    print(f"{'set':15}class     area  coverage  efficiency  mask error  check error  width")
    results, correlations = [], {}
    for name in arguments.sets:
        images, class_count = (
            load_images(arguments, name),
            len(load_dataset(arguments.data, name).legend.names),
        )
        matrices = [confusion(*map(torch.from_numpy, image[:2]), class_count) for image in images]
        correlations[name] = correlate_scores(images, matrices)
        for label, result in simulate_checks(
            images, sum(matrices).numpy(), arguments.points, arguments.checks
        ).items():
            print(
                f"{name:15}{label:5}" + "{:9.2%}{:10.1%}{:12.1f}{:12.0%}{:13.0%}{:7.2f}".format(*result),
                flush=True,
            )
            results.append(result)
    print_totals("all", results)
    print_totals("common", [result for result in results if result.fraction > RARE_CLASS_FRACTION])
    print_totals("rare", [result for result in results if result.fraction <= RARE_CLASS_FRACTION])
    print(f"\n{'Spearman':15}confidence  expected mIoU  stability")
    for name, row in (correlations | {"mean": np.nanmean(list(correlations.values()), 0)}).items():
        print(f"{name:15}" + "{:10.2f}{:15.2f}{:11.2f}".format(*row))


if __name__ == "__main__":
    main()
