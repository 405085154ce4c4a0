"""The two experiments of StyP-Boost: scenes (its Tables 2 and 3) and road surfaces (its Table 1)."""

import io
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from matplotlib.figure import Figure
from PIL import Image, ImageDraw
from torch import Tensor

from jcas_torch.cli.console import print_table
from jcas_torch.cli.experiments.pretrained_styles import PretrainedStyleVariant
from jcas_torch.cli.train.command import train_and_score
from jcas_torch.cli.train.run import TrainingRun
from jcas_torch.data.dataset import SegmentationDataset
from jcas_torch.errors import InputError
from jcas_torch.features.backbone import Backbone, load_network
from jcas_torch.features.cache import ImageFeatures
from jcas_torch.features.examples import ExampleSet, TrainingExample
from jcas_torch.field.learning.training_graphs import TrainingImage
from jcas_torch.field.random_field import RandomField
from jcas_torch.inference.overlays import encode_image
from jcas_torch.metrics import compute_accuracy, compute_iou, compute_precision, compute_scores, confusion
from jcas_torch.model_selection.grouping import assign_groups
from jcas_torch.reporting.boosting_diagnostics import (
    THUMBNAIL_SIZE,
    LearningCurve,
    StyleSummary,
    compute_learning_curves,
    encode_images,
    summarise_styles,
)
from jcas_torch.runtime.precision import use_full_precision
from jcas_torch.segmenter import Segmenter
from jcas_torch.unary.stypboost.classifier import BoostedUnary, find_boosted_unary
from jcas_torch.unary.stypboost.styles.model import StyleHyperparameters, infer_style_from_labels
from jcas_torch.unary.stypboost.training import BoosterTrainer
from jcas_torch.utils.filesystem import format_count

CRF_ROWS = ("denseboost", "styp2", "cascade", "latent", "pretrained")

MAX_PLOTTED_IMAGES = 45
"""The maximum number of images per split that the diagnostic plots use."""

VariantPredictor = Callable[[ImageFeatures], Tensor]
"""Maps an image's features to L×H×W logits."""

MAX_MONTAGE_COLUMNS = 6
MONTAGE_GAP_PIXELS = 4


@dataclass
class VariantComparison:
    """The variants that the paper's tables compare, all derived from one fitted model."""

    model: Segmenter
    seed: int

    @property
    def unary(self) -> BoostedUnary:
        if not (unary := find_boosted_unary(self.model.unary)):
            raise InputError("model: this experiment needs boosted unaries, such as model=stypboost")
        return unary

    @property
    def model_indices(self) -> dict[str, int]:
        """Maps each row name to its index in `unary.models`, in ascending order of style count."""
        style_counts = [len(model.styles.vectors) for model in self.unary.models]
        return {
            f"styp{count}" if count > 1 else "denseboost": style_counts.index(count)
            for count in sorted(style_counts)
        }

    def build_single_variant(self, row: str) -> VariantPredictor:
        """Return the single model of `row`, with the style chosen by its scene classifier."""
        if row not in self.model_indices:
            raise InputError(
                f"model.unary.styles: the row {row} needs keep=all, its number of styles in counts, "
                "and enough images"
            )
        return self.unary.make_variant([self.unary.models[self.model_indices[row]]], inference="classifier")

    def train_independent_variant(self, training: ExampleSet) -> VariantPredictor:
        """Train a single-style model for each of two styles. The scene classifier selects one per image."""
        unary, model_index, settings = self.unary, self.model_indices["styp2"], self.unary.settings
        encoders = dict.fromkeys(training, unary.describer)
        generator = torch.Generator().manual_seed(self.seed)
        trainer = BoosterTrainer(training, encoders, [], settings.channels, settings.booster, generator)
        label_model = unary.models[model_index].styles.labels.log_theta
        styles = {
            example: infer_style_from_labels(trainer.images[example].labels, label_model)
            for example in training
        }
        variants_by_style = {}
        for style in set(styles.values()):
            style_examples = training.make_subset(example for example in training if styles[example] == style)
            model = trainer.train_model(StyleHyperparameters(), style_examples, trainer.rounds)
            model.calibration.offsets = label_model.new_zeros(training.num_classes)
            variants_by_style[style] = unary.make_variant([model], inference="classifier")

        def predict_logits(features: ImageFeatures) -> Tensor:
            prior = unary.compute_hypotheses(features)[model_index].prior
            return variants_by_style[max(variants_by_style, key=lambda style: prior[style].item())](features)

        return predict_logits

    def score_variant(
        self, variant: VariantPredictor, test: ExampleSet, validation: ExampleSet | None = None
    ) -> Tensor:
        """Return the confusion matrix of `variant` on `test`, with a CRF trained on `validation` if given."""
        infer_labels = None
        if validation:
            field = RandomField(test.num_classes, self.model.settings.field).to(test.device)
            images = [
                TrainingImage(example.features, variant, example.mask.byte().cpu(), example.group_id)
                for example in validation
            ]
            field.fit_features(images, self.seed, validation.ranks)
            infer_labels = field.make_inference(["full"])

        def compute_example_confusion(example: TrainingExample) -> Tensor:
            logits = variant(example.features)
            labels = infer_labels(example.features, logits)["full"] if infer_labels else logits.max(0).indices
            return confusion(example.mask, labels, test.num_classes)

        return torch.stack(test.map_examples(compute_example_confusion, "Scoring")).sum(0)


@use_full_precision()
def reproduce_scene_tables(
    run: TrainingRun, published: dict[str, Any], backbone: dict[str, Any] | None = None
) -> None:
    """Write Tables 2 and 3. `backbone` holds the `Backbone` settings of the `pretrained` rows, if any."""
    splits = _require_split(run, "val"), _require_split(run, "test")
    scene_backbone = None if backbone is None else Backbone.from_mapping(backbone)
    if scene_backbone:
        load_network(scene_backbone.name, run.device)  # Report a failed download before training.
    comparison = _train_comparison_model(run)
    validation, test = (comparison.model.build_examples(split, ranks=run.ranks) for split in splits)
    validation = assign_groups(validation)
    variants = {
        row: comparison.build_single_variant(row) for row in ("denseboost", "styp2", "styp3", "styp4")
    }
    training = comparison.model.build_examples(run.splits.train, ranks=run.ranks).labelled
    variants["denseboost_x2"] = comparison.train_independent_variant(training)
    variants |= {
        inference: comparison.unary.make_variant(comparison.unary.models, inference=inference)
        for inference in ("cascade", "latent")
    }
    if scene_backbone:
        variants["pretrained"] = PretrainedStyleVariant(comparison.unary, scene_backbone, training)
    crf_rows = [row for row in CRF_ROWS if row in variants]
    rows = {}
    for row, variant in variants.items():
        rows[row] = comparison.score_variant(variant, test)
        if row in crf_rows:
            rows[f"{row}_crf"] = comparison.score_variant(variant, test, validation)
    rows["published"] = run.evaluate_overrides(published, ["full"]).confusions["full"].sum(0)
    _write_results_table(run, rows)
    class_rows = (
        [row, *compute_iou(matrix).tolist(), compute_accuracy(matrix)] for row, matrix in rows.items()
    )
    print_table(["IoU", *comparison.model.classes, "overall"], class_rows)
    accuracy_rows = (
        [title, *(compute_accuracy(rows[row + suffix]) for row in crf_rows)]
        for title, suffix in (("unary", ""), ("unary + CRF", "_crf"))
    )
    print_table(["accuracy", *crf_rows], accuracy_rows)


@use_full_precision()
def reproduce_road_table(run: TrainingRun, published: dict[str, Any]) -> None:
    split = _require_split(run, "test")
    comparison = _train_comparison_model(run)
    test = comparison.model.build_examples(split, ranks=run.ranks)
    rows = {
        row: comparison.score_variant(comparison.build_single_variant(row), test)
        for row in comparison.model_indices
    }
    rows["published"] = run.evaluate_overrides(published, ["unary"]).confusions["unary"].sum(0)
    _write_results_table(run, rows)
    cells = (
        [
            row,
            *(
                f"{precision:.1f} ({iou:.1f})"
                for precision, iou in zip(compute_precision(matrix), compute_iou(matrix), strict=True)
            ),
            compute_accuracy(matrix),
        ]
        for row, matrix in rows.items()
    )
    print_table(["precision (IoU)", *comparison.model.classes, "overall"], cells)


def _require_split(run: TrainingRun, name: str) -> SegmentationDataset:
    if (split := getattr(run.evaluation_splits, name)) is None:
        raise InputError(
            f"dataset: this experiment needs a {name} split of images that are not used for training; "
            f"list their stems in {name}.txt"
        )
    return split


def _train_comparison_model(run: TrainingRun) -> VariantComparison:
    """Train and score the model, then plot its learning curves and styles."""
    train_and_score(run)
    model = run.load_saved_model()
    comparison = VariantComparison(model, run.options.seed)
    unary = comparison.unary
    samples = {
        name: list(encode_images(model, unary, dataset)[:MAX_PLOTTED_IMAGES])
        for name, dataset in run.splits.items()[:2]
    }
    plots = {
        "curves.png": plot_learning_curves(
            {name: compute_learning_curves(unary, images) for name, images in samples.items()}
        ),
        "styles.png": draw_style_montage(summarise_styles(model, unary, samples["train"])),
    }
    for name, plot in plots.items():
        run.write_file(name, partial(encode_image, plot, "png"))
    return comparison


def _write_results_table(run: TrainingRun, rows: Mapping[str, Tensor]) -> None:
    class_names = run.splits.legend.names
    run.write_json("table.json", {row: compute_scores(matrix, class_names) for row, matrix in rows.items()})


def plot_learning_curves(splits: Mapping[str, Sequence[LearningCurve]]) -> Image.Image:
    """Plot the learning curves, with one panel per split."""
    figure = Figure((4.5 * len(splits), 3.2), layout="constrained")
    panels = figure.subplots(1, len(splits), squeeze=False)[0]
    for axes, (name, curves) in zip(panels, splits.items(), strict=True):
        for style_count, rounds, accuracies in curves:
            axes.plot(rounds, accuracies, label=format_count(style_count, "style"))
        axes.set(title=name, xlabel="round", ylabel="accuracy (%)")
        axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(file := io.BytesIO(), dpi=110)
    return Image.open(file).convert("RGB")


def draw_style_montage(styles: Sequence[StyleSummary]) -> Image.Image:
    """Draw a montage with one row of thumbnails per style."""
    width, height = (size + MONTAGE_GAP_PIXELS for size in THUMBNAIL_SIZE)
    column_count = min(MAX_MONTAGE_COLUMNS, max(len(style.images) for style in styles))
    montage = Image.new("RGB", (column_count * width, len(styles) * height), "white")
    for row, style in enumerate(styles):
        for column, image in enumerate(style.images[:column_count]):
            montage.paste(image.thumbnail, (column * width, row * height))
        ImageDraw.Draw(montage).text(
            (6, row * height + 3), style.name, "white", font_size=16, stroke_width=2, stroke_fill="black"
        )
    return montage
