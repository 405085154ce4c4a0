"""Scoring of infer.py's predictions against the ground-truth masks in `masks=`."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from jcas_torch.cli.config import InferOptions
from jcas_torch.cli.console import print_scores, print_table
from jcas_torch.cli.infer.derived_files import DerivedFiles
from jcas_torch.cli.infer.output_directory import METRICS_FILE, OutputDirectory, to_json
from jcas_torch.constants import UNLABELLED
from jcas_torch.data.ground_truth import GroundTruth
from jcas_torch.data.masks.options import MaskOptions
from jcas_torch.data.results.manifest import ObjectOptions
from jcas_torch.io.lazy_array import ArrayView, LazyArray, allocate_zeros
from jcas_torch.io.legend import Legend
from jcas_torch.metrics import compute_relative_errors, compute_scores
from jcas_torch.utils.filesystem import format_count


class ImageScore(NamedTuple):
    confusion: Tensor
    quantities: dict[str, Tensor]
    """For "area" and "count", the 2×L true and predicted values in the regions that have a full mask."""


class Scorer:
    """Any rank scores an image with `score_labels`, and every rank passes the result to `add_score`."""

    def __init__(
        self,
        options: InferOptions,
        legend: Legend,
        object_options: ObjectOptions,
        input_directory: Path,
        paths: list[Path],
    ) -> None:
        assert options.masks
        self.legend, mask_options = legend, MaskOptions.from_mapping(options.dataset)
        self.object_options, self.counts_objects = object_options, options.objects
        self.ground_truth = GroundTruth(
            options.masks, paths, input_directory, legend, options.checkpoint, mask_options
        )
        self.confusion = torch.zeros(len(legend.names), len(legend.names), dtype=torch.long)
        self.image_quantities: list[dict[str, Tensor]] = []

    @property
    def has_scores(self) -> bool:
        return bool(self.confusion.any())

    def score_labels(self, path: Path, labels: LazyArray) -> ImageScore | None:
        """Score the predicted `labels`, or return None if the image `path` has no mask."""
        if not self.ground_truth.has_mask(path):
            return None
        confusion, dense_confusion = torch.zeros_like(self.confusion), torch.zeros_like(self.confusion)
        # The labels are stored plus 1 in uint8, so that the initial zeros are `UNLABELLED`.
        shifted_labels = allocate_zeros(labels.shape, np.uint8) if self.counts_objects else None
        for region in self.ground_truth.iter_regions(path, labels):
            confusion += region.confusion
            if region.is_dense:
                dense_confusion += region.confusion
                if shifted_labels is not None:
                    shifted_labels[region.window] = region.labels + 1
        quantities = {"area": torch.stack([dense_confusion.sum(1), dense_confusion.sum(0)])}
        if shifted_labels is not None:
            true_labels = ArrayView(
                labels.shape, np.dtype(np.uint8), lambda window: shifted_labels[window] - 1
            )
            quantities["count"] = torch.stack(
                [
                    self._count_objects(path, true_labels, labels),
                    self._count_objects(path, labels, true_labels),
                ]
            )
        return ImageScore(confusion, quantities)

    def add_score(self, score: ImageScore) -> None:
        self.confusion += score.confusion
        self.image_quantities.append(score.quantities)

    def write_scores(self, output_directory: OutputDirectory) -> None:
        self.ground_truth.check_class_order(self.confusion)
        for note in self.ground_truth.notes:
            print(note)
        stages = {"full": compute_scores(self.confusion, self.legend.names)}
        errors = {
            f"{quantity}_error": class_errors
            for quantity in self.image_quantities[0]
            if (class_errors := self._compute_errors(quantity))
        }
        output_directory.write_aggregate_file(
            METRICS_FILE, lambda path: path.write_bytes(to_json({"test": stages} | errors))
        )
        print_scores("test", stages, self.legend.names)
        for key, class_errors in errors.items():
            header = key.replace("_", " "), "true", "predicted", "total %", "lowest %", "highest %"
            print_table(header, ([name, *error.values()] for name, error in class_errors.items()))
        scored_count_text = format_count(len(self.image_quantities), "labelled image")
        print(f"Wrote the scores of the {scored_count_text} to {output_directory.root / METRICS_FILE}.")

    def _count_objects(self, path: Path, labels: LazyArray, other_labels: LazyArray) -> Tensor:
        """Count each class's objects in `labels`, without the pixels that are missing in `other_labels`."""
        shared_labels = ArrayView(
            labels.shape,
            np.dtype(np.uint8),
            lambda window: np.where(other_labels[window] == UNLABELLED, UNLABELLED, labels[window]),
        )
        object_maps = DerivedFiles(path, "", shared_labels, self.legend, self.object_options).object_maps
        object_labels = np.concatenate([object_map.labels for object_map in object_maps])
        return torch.from_numpy(np.bincount(object_labels, minlength=len(self.legend.names)))

    def _compute_errors(self, quantity: str) -> dict[str, dict[str, Any]]:
        """Return the entry of `quantity` in metrics.json, for the classes whose true value is not zero."""
        true_values, predicted_values = torch.stack([values[quantity] for values in self.image_quantities], 1)
        return {
            self.legend.names[label]: {
                "true": int(true_values[:, label].sum()),
                "predicted": int(predicted_values[:, label].sum()),
                **error._asdict(),
            }
            for label, error in compute_relative_errors(true_values, predicted_values).items()
        }
