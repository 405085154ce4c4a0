"""The files of the full model: its scores, and the masks and object tables that it produced."""

import csv
import json
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from jcas_torch.constants import UNLABELLED
from jcas_torch.data.annotations.base import is_background
from jcas_torch.data.class_matching import match_classes
from jcas_torch.data.results.reader import StoredResult, read_results
from jcas_torch.errors import InputError
from jcas_torch.io.legend import Legend
from jcas_torch.io.registry import read_header
from jcas_torch.napari_plugin.scribble_store import ScribbleStore, back_up_file, check_label_shape
from jcas_torch.reporting.csv_files import escape_formula, open_csv
from jcas_torch.utils.filesystem import wrap_read_errors

SCORE_DESCRIPTIONS = {
    "test": "the test images",
    "val": "the validation images",
    "cross_validation": "labels held out from training",
    "same_scene": "held-out parts of one scene",
    "train": "the training labels themselves",
}
"""What each entry of metrics.json was measured on, in order of preference."""


class ModelScores(NamedTuple):
    description: str
    iou: dict[str, float]
    """By class name, from 0 to 100."""
    unscored_names: list[str]
    """The classes that are labelled in only one image."""


class CountingOptions(NamedTuple):
    """The infer.py settings of the same names."""

    objects: bool = True
    split: bool = False
    min_size: int = 0


class ResultStore:
    """Reads and writes each image's mask as D×H×W stroke values, which are 0 at pixels without a class.

    The directory is outside the dataset, where its masks could be mistaken for labels.
    """

    def __init__(self, store: ScribbleStore) -> None:
        self._store = store
        self.directory = store.root.with_name(f"{store.root.name}_results")
        self.model_path = self.directory / "model.safetensors"
        self.output_directory = self.directory / "segmented"
        self.scores: ModelScores | None = None
        self.corrected_indices = frozenset[int]()
        self._results: dict[int, StoredResult] = {}

    def build_training_arguments(self, model: str) -> list[str]:
        corrections = [f"dataset.corrections={self.output_directory}"] if self._index_results() else []
        return [
            "dataset=folder",
            f"dataset.root={self._store.root}",
            *corrections,
            f"model={model}",
            f"output={self.directory}",
            "overwrite=true",
        ]

    def build_inference_arguments(self, options: CountingOptions) -> list[str]:
        if not self.model_path.exists():
            raise InputError("Train the full model first.")
        object_settings = options._asdict() if options.objects else {}
        return [
            f"checkpoint={self.model_path}",
            f"input={self._store.image_directory}",
            f"output={self.output_directory}",
            "overlays=true",
            *(f"{key}={value}" for key, value in object_settings.items() if value),
        ]

    def load_results(self, report: Callable[[int, int], object] = lambda done, total: None) -> None:
        """Find the masks and their corrections. `report(done, total)` is called before each checksum."""
        self._results = results = self._index_results()
        corrected_indices = set()
        for done, (index, result) in enumerate(list(results.items())):
            report(done, len(results))
            if result.is_corrected:
                corrected_indices.add(index)
        self.corrected_indices = frozenset(corrected_indices)

    def get_counting_options(self) -> CountingOptions:
        """Return the options with which the masks were last measured."""
        for result in list(self._results.values()):
            if derivation := result.record.derivation:
                options = derivation.object_options
                return CountingOptions(split=bool(options.split_labels), min_size=options.min_size)
        return CountingOptions()

    def load_scores(self) -> None:
        self.scores = None
        if (path := self.directory / "metrics.json").exists():
            with wrap_read_errors(path):
                metrics = json.loads(path.read_bytes())
                key = next(key for key in SCORE_DESCRIPTIONS if key in metrics)
                scores = metrics[key]["full"]
                self.scores = ModelScores(
                    SCORE_DESCRIPTIONS[key], scores["iou"], scores.get("not_scored", [])
                )

    def read_mask(
        self, index: int, class_names: Mapping[int, str], shape: tuple[int, ...] | None = None
    ) -> np.ndarray | None:
        """Read the mask of image `index` in the values of `class_names`, or return None if there is none.

        It must have `shape` if that is given.
        """
        if not (class_names and (result := self._results.get(index))):
            return None
        result.check_image()
        legend = _make_legend(class_names)
        label_values = np.zeros(UNLABELLED + 1, np.uint8)
        label_values[: len(legend.values)] = legend.values
        values = label_values[match_classes(result.legend, legend)][result.open_labels()[...]]
        values = values.reshape(-1, *values.shape[-2:])
        check_label_shape(result.mask_path, values.shape, shape or values.shape)
        return values

    def resolve_edit(
        self, index: int, edited: np.ndarray, previous: np.ndarray, class_names: Mapping[int, str]
    ) -> np.ndarray:
        """Return the mask to save for image `index`, after `previous` was changed to `edited`.

        Erased pixels become the background class, if there is one. Raise `InputError` for a painted value
        that is not a class of the model.
        """
        is_changed, value_labels = edited != previous, self._map_values(index, class_names)
        for value in np.unique(edited[is_changed]).tolist():
            if value and value_labels[value] == UNLABELLED:
                raise InputError(
                    f"The result has no class {class_names.get(value, value)!r}, so that edit is discarded. "
                    "Paint the class as strokes, then train and segment again."
                )
        background_values = (
            value
            for value, name in class_names.items()
            if is_background(name) and value_labels[value] != UNLABELLED
        )
        return np.where(is_changed & (edited == 0), np.uint8(next(background_values, 0)), edited)

    def write_mask(self, index: int, values: np.ndarray, class_names: Mapping[int, str]) -> None:
        labels = self._map_values(index, class_names)[values]
        self._write_labels(index, labels if read_header(self._store.paths[index]).stack else labels[0])

    def discard_correction(self, index: int) -> None:
        """Move the mask of image `index` to the backups, so that infer.py predicts it again."""
        back_up_file(self._results[index].mask_path, self.output_directory)
        del self._results[index]
        self.corrected_indices -= {index}

    def erase_class(self, value: int, class_names: Mapping[int, str]) -> None:
        """Make the class `value` unlabelled in every corrected mask. The previous files are backed up."""
        self.load_results()
        for index in self.corrected_indices:
            result, label = self._results[index], self._map_values(index, class_names)[value]
            if label != UNLABELLED and (is_class := (labels := result.open_labels()[...]) == label).any():
                back_up_file(result.mask_path, self.output_directory, keep_original=True)
                self._write_labels(index, np.where(is_class, np.uint8(UNLABELLED), labels))

    def read_object_counts(self, index: int) -> dict[str, int] | None:
        """Return the object count of each class in image `index`, or None if its mask is not measured."""
        if not (result := self._results.get(index)) or not (path := result.find_current_measurements()):
            return None
        with wrap_read_errors(path), open_csv(path) as file:
            row_counts = Counter(row["class"] for row in csv.DictReader(file))
        return {
            name: row_counts[escape_formula(name)] for name in result.legend.names if not is_background(name)
        }

    def _write_labels(self, index: int, labels: np.ndarray) -> None:
        self._results[index] = result = self._results[index].write_labels(labels)
        self.corrected_indices = self.corrected_indices - {index} | (
            {index} if result.is_corrected else set()
        )

    def _map_values(self, index: int, class_names: Mapping[int, str]) -> np.ndarray:
        """Return the lookup table from stroke value to the label in the mask of image `index`."""
        legend = _make_legend(class_names)
        return match_classes(legend, self._results[index].legend)[legend.label_table]

    def _index_results(self) -> dict[int, StoredResult]:
        indices = {
            path.relative_to(self._store.image_directory).as_posix(): index
            for index, path in enumerate(self._store.paths)
        }
        results = []
        with suppress(InputError):  # Nothing has been segmented yet.
            results = read_results(self.output_directory).results
        return {indices[result.image_name]: result for result in results if result.image_name in indices}


def _make_legend(class_names: Mapping[int, str]) -> Legend:
    return Legend(names=tuple(class_names.values()), values=tuple(class_names))
