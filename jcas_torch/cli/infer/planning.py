"""Comparison of a command with its output directory, to find reusable, outdated and renamed results.

An image's mask and probabilities come from the model. Its other files are derived from the mask file, so they
follow a correction, and a change of their options does not segment the image again.
"""

from collections import Counter
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from jcas_torch.cli.config import InferOptions
from jcas_torch.cli.infer.conflicts import ConflictChecker, exclude_names
from jcas_torch.cli.infer.matching import ImageTask, match_records
from jcas_torch.cli.infer.output_directory import (
    DERIVED_KINDS,
    METRICS_FILE,
    OBJECT_KINDS,
    OBJECTS_FILE,
    OVERLAYS_DIRECTORY,
    PROBABILITIES_DIRECTORY,
    OutputDirectory,
)
from jcas_torch.constants import UNLABELLED
from jcas_torch.data.class_matching import match_classes
from jcas_torch.data.results.manifest import (
    DERIVATION_VERSION,
    MASKS_DIRECTORY,
    MEASUREMENTS_DIRECTORY,
    SUMMARY_FILE,
    ManifestRecord,
    ObjectOptions,
    compute_file_checksum,
)
from jcas_torch.data.results.migrations import recover_legend
from jcas_torch.data.results.reader import try_compute_digest
from jcas_torch.errors import InputError
from jcas_torch.io.legend import Legend


class DerivationTask(NamedTuple):
    """The files to derive from one image's mask."""

    kinds: list[str]
    object_options: ObjectOptions


@dataclass
class InferencePlan:
    has_objects: bool
    """Whether objects are measured: on request, or to keep the objects.csv of an earlier run complete."""
    pending_paths: list[Path] = field(default_factory=list)
    """The images to segment."""
    derivation_tasks: dict[str, DerivationTask] = field(default_factory=dict)
    """By image name: those of `pending_paths`, and of the masks whose derived files are missing or stale."""
    records: list[ManifestRecord] = field(default_factory=list)
    """The records that remain, for this input and for other inputs, with the names after `moves`."""
    moves: dict[str, str | None] = field(default_factory=dict)
    """The new name of each file of a renamed image, or None for a user's file whose image was replaced."""
    outdated_files: list[str] = field(default_factory=list)
    """The files that infer.py wrote and that are neither moved nor listed in `records`."""
    unavailable_images: list[str] = field(default_factory=list)
    """The names of images outside this input whose derived files are stale, but which have been moved."""


class InferencePlanner:
    """Builds an `InferencePlan` read-only, so a rejected command leaves the output directory unchanged."""

    def __init__(
        self,
        output_directory: OutputDirectory,
        tasks: Mapping[Path, ImageTask],
        options: InferOptions,
        legend: Legend,
        object_options: ObjectOptions,
    ) -> None:
        self.output_directory, self.manifest = output_directory, output_directory.manifest
        self.tasks, self.options, self.legend = tasks, options, legend
        self.get_digest = cache(try_compute_digest)
        self.previous_legend = self._find_previous_legend()
        previous_options = self._find_previous_object_options()
        self.plan = InferencePlan(has_objects=options.objects or previous_options is not None)
        self.object_options = previous_options
        """None if each image keeps the options of its existing files."""
        if (
            options.objects
            or options.split
            or options.min_size
            or (options.outlines and not previous_options)
        ):
            self.object_options = object_options
        self.directory_kinds = set(OBJECT_KINDS if self.plan.has_objects else ())
        """The derived kinds of every image in the output directory."""
        requested_kinds = filter(None, (OVERLAYS_DIRECTORY if options.overlays else None, options.outlines))
        self.input_kinds = {*self.directory_kinds, *requested_kinds}
        """The derived kinds of this input's images."""

    def build_plan(self) -> InferencePlan:
        plan, options = self.plan, self.options
        checker = ConflictChecker(self.output_directory, self.tasks, options.overwrite)
        existing_files = self.output_directory.list_image_outputs()
        aggregate_files = {SUMMARY_FILE: True, METRICS_FILE: options.masks, OBJECTS_FILE: options.objects}
        checker.reject_user_files(
            existing_files,
            [MASKS_DIRECTORY, *[PROBABILITIES_DIRECTORY] * options.probabilities, *sorted(self.input_kinds)],
            [name for name, is_requested in aggregate_files.items() if is_requested],
        )
        matches = match_records(self.manifest, self.tasks, self.get_digest)
        dropped_records = matches.replaced_records + checker.find_conflicting_records(matches.other_records)
        for record in dropped_records:
            plan.moves |= dict.fromkeys(filter(self.manifest.is_user_file, record.file_names))
        for path in self.tasks:
            self._plan_image(path, matches.records_by_path.get(path))
        dropped_names = {record.summary.image for record in dropped_records}
        for record in matches.other_records:
            if record.summary.image not in dropped_names:
                self._plan_other_image(record)
        moved_files = {*plan.moves, *plan.moves.values()}
        kept_files = [
            name for record in plan.records for name in record.file_names if name not in moved_files
        ]
        unrecorded_files = exclude_names(existing_files, [*kept_files, *plan.moves])
        plan.outdated_files = list(filter(self.manifest.is_generated_file, unrecorded_files))
        checker.reject_unrecorded_masks(plan.outdated_files)
        return plan

    def _plan_image(self, path: Path, record: ManifestRecord | None) -> None:
        task = self.tasks[path]
        checksum = self.manifest.compute_checksum(record.mask_name) if record else None
        is_corrected = checksum not in self.manifest.checksums
        is_current = record and (record.digest, record.recipe) == (self.get_digest(path), task.cache_key)
        if not record or not (
            is_corrected
            or (
                is_current
                and checksum == record.files.get(record.mask_name)
                and _rename_file(record.mask_name, record.stem, task.stem) == task.file_names[MASKS_DIRECTORY]
            )
        ):
            self.plan.pending_paths.append(path)
            self.plan.derivation_tasks[task.image_name] = DerivationTask(
                sorted(self.input_kinds), self.object_options or ObjectOptions()
            )
            return
        probabilities_name = _rename_file(task.file_names[PROBABILITIES_DIRECTORY], task.stem, record.stem)
        is_pending = (
            not is_current
            or (self.options.probabilities and not self._is_present(record, probabilities_name))
            # Scores must measure the model, so an image with a corrected mask is segmented again.
            or (is_corrected and self.options.masks)
        )
        derivation_task = self._build_derivation_task(record, self.input_kinds)
        record = self._update_legend(record)
        if not is_current:
            record = self._remove_files(record, [MASKS_DIRECTORY, PROBABILITIES_DIRECTORY])
        is_renamed = (record.summary.image, record.stem) != (task.image_name, task.stem)
        is_stale = is_renamed or not self._has_current_files(record, checksum, derivation_task)
        # If files are only missing, such as newly requested outlines, the others are kept and reused.
        if is_stale and (
            is_renamed or is_pending or not _has_current_derivation(record, checksum, derivation_task)
        ):
            record = self._remove_derived_files(record)
        if is_pending:
            self.plan.pending_paths.append(path)
        if is_pending or is_stale:
            self.plan.derivation_tasks[task.image_name] = derivation_task
        self.plan.records.append(self._rename_record(record, task))

    def _plan_other_image(self, record: ManifestRecord) -> None:
        """Keep the result of an image outside this input, and update it if its mask or options changed."""
        checksum = self.manifest.compute_checksum(record.mask_name)
        if checksum in self.manifest.checksums and checksum != record.files.get(record.mask_name):
            return  # An interrupted run left an earlier model's mask.
        derivation_task = self._build_derivation_task(record, self.directory_kinds)
        record = self._update_legend(record)
        if record.recipe.model != next(iter(self.tasks.values())).cache_key.model:
            record = self._remove_files(record, [MASKS_DIRECTORY, PROBABILITIES_DIRECTORY])
        is_stale = not self._has_current_files(record, checksum, derivation_task)
        image_path = self.manifest.resolve_source_path(record)
        if is_stale and derivation_task.kinds and try_compute_digest(image_path) != record.digest:
            self.plan.unavailable_images.append(record.summary.image)
            derivation_task = derivation_task._replace(kinds=[])
            is_stale = not self._has_current_files(record, checksum, derivation_task)
        if is_stale:
            record = self._remove_derived_files(record)
            self.plan.derivation_tasks[record.summary.image] = derivation_task
        self.plan.records.append(record)

    def _build_derivation_task(self, record: ManifestRecord, kinds: Collection[str]) -> DerivationTask:
        """Return the task for `kinds` and for the derived kinds that `record` already has."""
        existing_kinds = (
            kind
            for kind in DERIVED_KINDS
            if record.names.get(kind) in record.files and self.manifest.has_file(record.names[kind])
        )
        return DerivationTask(
            sorted({*kinds, *existing_kinds}), self.object_options or self._get_object_options(record)
        )

    def _has_current_files(self, record: ManifestRecord, checksum: str | None, task: DerivationTask) -> bool:
        """Return whether the mask with `checksum` has been measured, and has all the files of `task`."""
        return _has_current_derivation(record, checksum, task) and all(
            self._is_present(record, record.names.get(kind, "")) for kind in task.kinds
        )

    def _is_present(self, record: ManifestRecord, name: str) -> bool:
        """Return whether the file `name` of `record` exists, either as recorded or user-modified."""
        if name not in record.files or not self.manifest.has_file(name):
            return False
        checksum = self.manifest.compute_checksum(name)
        return checksum == record.files[name] or checksum not in self.manifest.checksums

    def _remove_derived_files(self, record: ManifestRecord) -> ManifestRecord:
        directories = [record.names[kind].partition("/")[0] for kind in DERIVED_KINDS if kind in record.names]
        return self._remove_files(record, directories).model_copy(update={"derivation": None})

    def _remove_files(self, record: ManifestRecord, directories: Collection[str]) -> ManifestRecord:
        """Return `record` without its files in `directories`, which become outdated. User files remain."""
        files = {
            name: checksum
            for name, checksum in record.files.items()
            if name.partition("/")[0] not in directories or self.manifest.is_user_file(name)
        }
        return record.model_copy(update={"files": files})

    def _rename_record(self, record: ManifestRecord, task: ImageTask) -> ManifestRecord:
        """Return `record` with the names of `task`, and plan the moves of its files."""
        update: dict[str, Any] = {
            "source": task.source,
            "summary": record.summary._replace(image=task.image_name),
        }
        if record.stem != task.stem:
            files = {}
            for name in filter(self.manifest.has_file, record.file_names):
                self.plan.moves[name] = new_name = _rename_file(name, record.stem, task.stem)
                # A checksum covers the file's name. An empty one matches no file, like that of a user's file.
                is_generated = self.manifest.is_generated_file(name)
                files[new_name] = (
                    compute_file_checksum(new_name, self.manifest.root / name) if is_generated else ""
                )
            names = {kind: _rename_file(name, record.stem, task.stem) for kind, name in record.names.items()}
            update |= {"stem": task.stem, "names": names, "files": files}
        return record.model_copy(update=update)

    def _update_legend(self, record: ManifestRecord) -> ManifestRecord:
        """If the model's legend has changed, note the one that the corrected mask of `record` has."""
        if self.previous_legend == self.legend:
            return record
        mask_legend = record.mask_legend or self.previous_legend
        return record.model_copy(
            update={"mask_legend": None if mask_legend == self.legend else mask_legend, "derivation": None}
        )

    def _find_previous_legend(self) -> Legend:
        """Return the legend of the existing results. That of the model is assumed if it is unknown."""
        records = [
            record for record in self.manifest.records.values() if self.manifest.has_file(record.mask_name)
        ]
        model_digests = {task.cache_key.model for task in self.tasks.values()}
        if not self.manifest.legend and any(
            record.recipe.model not in model_digests and self.manifest.is_user_file(record.mask_name)
            for record in records
        ):
            with suppress(InputError):
                return recover_legend(self.manifest, records)
        return self.manifest.legend or self.legend

    def _find_previous_object_options(self) -> ObjectOptions | None:
        """Return the options with which an earlier run measured objects, unless its tables are deleted."""
        option_counts = Counter(
            self._get_object_options(record)
            for record in self.manifest.records.values()
            if (name := record.names[MEASUREMENTS_DIRECTORY]) in record.files
            and any(map(self.manifest.has_file, (name, OBJECTS_FILE)))
        )
        return max(option_counts, key=option_counts.__getitem__, default=None)

    def _get_object_options(self, record: ManifestRecord) -> ObjectOptions:
        """Return the options of the derived files of `record`, with the labels of the model's legend."""
        options = record.derivation.object_options if record.derivation else ObjectOptions()
        labels = match_classes(self.previous_legend, self.legend)[list(options.split_labels)]
        return options.model_copy(update={"split_labels": tuple(sorted({*labels.tolist()} - {UNLABELLED}))})


def _has_current_derivation(record: ManifestRecord, checksum: str | None, task: DerivationTask) -> bool:
    """Return whether the derived files of `record` come from the mask with `checksum`, as `task` asks."""
    if not (derivation := record.derivation) or derivation.mask_checksum != checksum:
        return False
    return not task.kinds or (derivation.object_options, derivation.version) == (
        task.object_options,
        DERIVATION_VERSION,
    )


def _rename_file(name: str, stem: str, new_stem: str) -> str:
    """Return the output file `name` of the image `stem` for `new_stem`, with its directory and suffix."""
    directory, _, relative_name = name.partition("/")
    return f"{directory}/{new_stem}{relative_name.removeprefix(stem)}"
