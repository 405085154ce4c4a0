"""report.html: a self-contained report of a training run."""

import base64
import math
from collections.abc import Mapping, Sequence
from functools import cache, partial
from typing import Any, NamedTuple, Self

import jinja2
import torch
from PIL import Image
from torch import Tensor

from jcas_torch import metrics
from jcas_torch.constants import MIN_DENSE_COVERAGE, UNLABELLED
from jcas_torch.data.annotations.base import is_background
from jcas_torch.data.dataset import DatasetSplits
from jcas_torch.inference.overlays import (
    encode_image,
    render_greyscale,
    render_overlay,
    render_scribbles,
    to_rgb_image,
)
from jcas_torch.reporting import boosting_diagnostics
from jcas_torch.reporting.evaluation import AblationCase, Evaluation, compute_contributions
from jcas_torch.reporting.sampling import compute_pixel_budget, order_extremes_first, take_items
from jcas_torch.runtime.precision import use_full_precision
from jcas_torch.segmenter import Segmenter
from jcas_torch.unary.stypboost.classifier import find_boosted_unary
from jcas_torch.utils.sequences import select_items

EXTREME_IMAGE_COUNT = 3
"""Maximum number of best images that are shown, and of worst images."""

CURVE_BUDGET_FRACTION = 0.5
"""Fraction of the budget that the learning curves use for each split."""

MAX_EMBEDDED_SIZE = 640, 640
"""Maximum width and height of an embedded image."""

MAX_TICK_INTERVALS = 5
"""Approximate maximum number of intervals on an axis."""

MAX_MATRIX_CLASSES = 24
"""Maximum number of classes shown in a confusion matrix."""

TOP_ERROR_COUNT = 5


@use_full_precision()
def render_report(
    model: Segmenter,
    splits: DatasetSplits,
    evaluations: Mapping[str, Evaluation],
    cases: Sequence[AblationCase],
    seconds: Mapping[str, float],
    pixel_budget: float | None = None,
) -> bytes:
    """Render the report as UTF-8 HTML.

    The last split in `evaluations` is analysed in detail, and `cases` holds its images in the same order.
    `pixel_budget` limits the pixels that are processed again. It defaults to `compute_pixel_budget`.
    """
    split, evaluation = list(evaluations.items())[-1]
    confusions = evaluation.confusions["full"]
    pixel_budget = pixel_budget or compute_pixel_budget(model, len(splits.train))
    page = _load_template().render(
        names=model.classes,
        colours=model.legend.colours,
        training_count=len(splits.train),
        notes=splits.notes,
        scores={name: split_evaluation.compute_scores() for name, split_evaluation in evaluations.items()},
        counts={
            name: len(split_evaluation.confusions["full"]) for name, split_evaluation in evaluations.items()
        },
        split=split,
        by_class=rank_classes_by_iou(confusions.sum(0), evaluation.unscored_labels),
        unscored_labels=evaluation.unscored_labels,
        # Validation and out-of-fold images calibrate the model, so only test images measure the area error.
        area_errors=metrics.compute_area_errors(confusions[list(evaluation.dense_indices)])
        if split == "test"
        else {},
        dense_count=len(evaluation.dense_indices),
        matrix=ConfusionTable.from_counts(confusions.sum(0)),
        potentials={potential.name: potential for potential in model.field.model.get_potentials().components},
        strengths=model.field.strengths,
        seconds=seconds,
        **_build_image_context(model, confusions, cases, pixel_budget),
        **_build_boosting_context(model, splits, pixel_budget),
    )
    # A file's name need not be valid Unicode.
    return page.encode(errors="replace")


def _build_image_context(
    model: Segmenter, confusions: Tensor, cases: Sequence[AblationCase], pixel_budget: float
) -> dict[str, Any]:
    """Return the template context for the best and worst images, and for the potentials' contributions.

    The contributions are measured on those images and on as many others as `pixel_budget` allows.
    """
    # Rank by mIoU: accuracy would favour the images with the fewest pixels of a thin or rare class.
    mious = metrics.compute_present_class_miou(confusions)
    ranked_indices = [
        image_index
        for image_index in mious.argsort(descending=True, stable=True).tolist()
        if confusions[image_index].any()
    ]
    order = order_extremes_first(ranked_indices, EXTREME_IMAGE_COUNT)
    sample = take_items(select_items(cases, order), pixel_budget, min_count=2)
    transparent_label = find_background_label(model.classes, [case.labels["full"] for case in sample])
    figures = [
        _build_figure_context(model, case, transparent_label)
        | {"rank": ranked_indices.index(image_index) + 1, "miou": mious[image_index].item()}
        for image_index, case in zip(order[: 2 * EXTREME_IMAGE_COUNT], sample, strict=False)
    ]
    return {
        "figures": sorted(figures, key=lambda figure: figure["rank"]),
        "transparent_label": transparent_label,
        "ranked_count": len(ranked_indices),
        "sample_count": len(sample),
        "tiled": not all(case.is_whole_image for case in sample),
        "contributions": compute_contributions(model, sample),
    }


def find_background_label(names: Sequence[str], predictions: Sequence[Tensor]) -> int | None:
    """Return the label of the background class, or None.

    It is the class with a background name or else class 0, such as sound metal, if that covers more than half
    of the H×W `predictions`.
    """
    for label, name in enumerate(names):
        if is_background(name):
            return label
    first_class_pixels = sum(int((labels == 0).sum()) for labels in predictions)
    return 0 if 2 * first_class_pixels > sum(labels.numel() for labels in predictions) else None


def _build_figure_context(
    model: Segmenter, case: AblationCase, transparent_label: int | None
) -> dict[str, Any]:
    label_maps, greyscale = (case.mask, case.labels["full"]), render_greyscale(case.image)
    true_counts, predicted_counts = (
        labels.flatten().bincount(minlength=UNLABELLED + 1).cpu() for labels in label_maps
    )
    areas = (true_counts + predicted_counts)[:UNLABELLED]
    is_scribbled = true_counts[:UNLABELLED].sum() < MIN_DENSE_COVERAGE * true_counts.sum()
    render_labels = partial(
        render_overlay, greyscale, legend=model.legend, transparent_label=transparent_label
    )
    ground_truth_image = (
        render_scribbles(greyscale, case.mask, model.legend) if is_scribbled else render_labels(case.mask)
    )
    return {
        "name": case.name,
        "is_whole_image": case.is_whole_image,
        "panels": [to_rgb_image(case.image), ground_truth_image, render_labels(case.labels["full"])],
        "labels": areas.argsort(descending=True, stable=True)[: areas.count_nonzero()].tolist(),
        "transparent_label": None if is_scribbled else transparent_label,
        "unlabelled": bool(true_counts[UNLABELLED] and not is_scribbled),
    }


def _build_boosting_context(model: Segmenter, splits: DatasetSplits, pixel_budget: float) -> dict[str, Any]:
    """Return the template context for the first two splits' curves and the training sample's styles."""
    if not (unary := find_boosted_unary(model.unary)):
        return {"curves": {}, "styles": []}
    sources = {
        name: boosting_diagnostics.encode_images(model, unary, dataset)
        for name, dataset in splits.items()[:2]
    }
    # Illustrating the styles needs more images than a curve does.
    has_styles = len(unary.models[0].styles.vectors) > 1
    sources["train"] = take_items(
        sources["train"], pixel_budget * (1 if has_styles else CURVE_BUDGET_FRACTION)
    )
    samples = {
        name: take_items(images, pixel_budget * CURVE_BUDGET_FRACTION / len(unary.models))
        for name, images in sources.items()
    }
    curves = {
        name: split_curves
        for name, images in samples.items()
        if (split_curves := boosting_diagnostics.compute_learning_curves(unary, images))
    }
    all_curves = [curve for split_curves in curves.values() for curve in split_curves]
    accuracies = [value for curve in all_curves for value in curve.accuracies] or [100]
    return {
        "curves": curves,
        "curve_image_counts": {name: len(images) for name, images in samples.items()},
        "x": ChartAxis.from_range(0, max((curve.rounds[-1] for curve in all_curves), default=1)),
        "y": ChartAxis.from_range(min(accuracies), max(accuracies)),
        "styles": boosting_diagnostics.summarise_styles(model, unary, sources["train"]),
    }


@cache
def _load_template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("jcas_torch.reporting", "page"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["data_uri"] = _to_data_uri
    return environment.get_template("report.html")


def _to_data_uri(pil_image: Image.Image) -> str:
    pil_image.thumbnail(MAX_EMBEDDED_SIZE, Image.Resampling.BILINEAR)
    return "data:image/jpeg;base64," + base64.b64encode(encode_image(pil_image, "jpeg")).decode()


class ChartAxis(NamedTuple):
    ticks: list[int]

    @classmethod
    def from_range(cls, low: float, high: float) -> Self:
        """Return an axis with round integer ticks that cover the range from `low` to `high`."""
        from matplotlib.ticker import MaxNLocator  # Slow to import, and only boosted models have charts.

        # The locator returns integer ticks only if the range includes two distinct integers.
        top = math.ceil(high)
        bottom = min(math.floor(low), top - 1)
        ticks = MaxNLocator(MAX_TICK_INTERVALS, steps=[1, 2, 5, 10], integer=True).tick_values(bottom, top)
        return cls([round(tick) for tick in ticks])

    def to_percent(self, value: float) -> float:
        """Return the position of `value` along the axis, in percent."""
        return round(100 * (value - self.ticks[0]) / (self.ticks[-1] - self.ticks[0]), 2)


class ConfusionTable(NamedTuple):
    """A confusion matrix in percent of each true class."""

    labels: list[int]
    """Classes that occur in the ground truth or predictions; if too many, those with the most errors."""
    rows: dict[int, list[float]]
    """One row per label that occurs in the ground truth. An extra column sums any omitted classes."""
    omitted_count: int
    top_errors: list[tuple[int, int, float]]
    """The most frequent errors, as (true class, predicted class, percentage of all misclassified pixels)."""

    @classmethod
    def from_counts(cls, counts: Tensor) -> Self:
        """Build the table from L×L pixel `counts`."""
        error_counts = counts.clone().fill_diagonal_(0)
        order = (error_counts.sum(0) + error_counts.sum(1)).argsort(descending=True, stable=True)
        present_labels = order[(counts.sum(0) + counts.sum(1))[order] > 0]
        labels = present_labels[:MAX_MATRIX_CLASSES].sort().values.tolist()
        omitted_labels = present_labels[MAX_MATRIX_CLASSES:]
        columns = [counts[:, labels], counts[:, omitted_labels].sum(1, keepdim=True)]
        counts_by_column = torch.cat(columns if len(omitted_labels) else columns[:1], 1)
        rows = {
            label: (100 * counts_by_column[label] / counts[label].sum()).tolist()
            for label in labels
            if counts[label].any()
        }
        sorted_counts, flat_indices = error_counts.flatten().sort(descending=True, stable=True)
        top_errors = [
            (*divmod(flat_index, len(counts)), 100 * count / int(error_counts.sum()))
            for count, flat_index in zip(
                sorted_counts[:TOP_ERROR_COUNT].tolist(), flat_indices[:TOP_ERROR_COUNT].tolist(), strict=True
            )
            if count
        ]
        return cls(labels, rows, len(omitted_labels), top_errors)


class ClassScores(NamedTuple):
    """One class's scores in percent. A score is None if its denominator is zero."""

    label: int
    iou: float | None
    precision: float | None
    recall: float | None


def rank_classes_by_iou(matrix: Tensor, unscored_labels: Sequence[int] = ()) -> list[ClassScores]:
    """Return the scored classes by ascending IoU. Classes absent from the ground truth come last."""
    metric_functions = metrics.compute_iou, metrics.compute_precision, metrics.compute_recall
    rows = zip(*(metric(matrix).tolist() for metric in metric_functions), strict=True)
    class_scores = [
        ClassScores(label, *(value if math.isfinite(value) else None for value in row))
        for label, row in enumerate(rows)
        if label not in unscored_labels
    ]
    return sorted(class_scores, key=lambda scores: math.inf if scores.recall is None else scores.iou or 0)
