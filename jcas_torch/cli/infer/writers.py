"""Writing of one image's result: the model's files, and then those that are derived from the mask file."""

from collections.abc import Collection, Mapping
from contextlib import ExitStack
from functools import partial

from tqdm.auto import tqdm

from jcas_torch.cli.infer.derived_files import DerivedFiles
from jcas_torch.cli.infer.matching import ImageTask
from jcas_torch.cli.infer.output_directory import (
    INSTANCE_MAPS_DIRECTORY,
    PROBABILITIES_DIRECTORY,
    OutputDirectory,
    OutputFileWriter,
    StagedFile,
    build_file_names,
)
from jcas_torch.cli.infer.planning import DerivationTask
from jcas_torch.constants import UNLABELLED
from jcas_torch.data.class_matching import match_classes
from jcas_torch.data.results.manifest import (
    DERIVATION_VERSION,
    MASKS_DIRECTORY,
    Derivation,
    ManifestRecord,
)
from jcas_torch.data.results.mask_file import count_labels
from jcas_torch.data.results.reader import INVALID_MASK_ADVICE, StoredResult
from jcas_torch.errors import InputError
from jcas_torch.inference.batch import FileResult
from jcas_torch.io.lazy_array import LazyArray, make_lookup_view
from jcas_torch.io.registry import select_writer
from jcas_torch.segmenter import Segmenter
from jcas_torch.utils.filesystem import format_list


class ResultWriter:
    """Writes the result of one image. After an error, `record` describes the files that were written."""

    def __init__(self, output_directory: OutputDirectory, model: Segmenter, task: DerivationTask) -> None:
        self.output_directory, self.manifest = output_directory, output_directory.manifest
        self.legend, self.channel_names, self.task = model.legend, model.standard.channel_names, task
        self.record: ManifestRecord | None = None
        """None until the mask is written and measured."""

    def write_prediction(self, result: FileResult, image_task: ImageTask) -> None:
        """Write the files of a new `result`. A mask that the user has corrected is kept and measured."""
        segmentation, mask_writer = result.segmentation, image_task.mask_writer
        record = ManifestRecord(
            source=image_task.source,
            digest=result.digest,
            recipe=image_task.cache_key,
            stem=image_task.stem,
            names=image_task.file_names,
            files={},
            summary=segmentation.summary._replace(image=image_task.image_name),
        )
        previous_record = self.manifest.records.get(image_task.image_name)
        labels: LazyArray | None = None
        if previous_record:
            files = dict(previous_record.files)
            files.pop(previous_record.mask_name, None)
            record = record.model_copy(update={"files": files})
        if previous_record and self.manifest.is_user_file(previous_record.mask_name):
            names = record.names | {MASKS_DIRECTORY: previous_record.mask_name}
            record = record.model_copy(update={"names": names, "mask_legend": previous_record.mask_legend})
        else:
            values = make_lookup_view(segmentation.labels, self.legend.value_table)
            write_mask = partial(mask_writer.write_mask, values=values, legend=self.legend)
            with self.output_directory.stage_file(record.mask_name, write_mask) as staged_file:
                record = record.model_copy(
                    update={"derivation": self._build_derivation(staged_file.checksum)}
                )
                record = self._record_files(record, {record.mask_name: staged_file})
                if self.output_directory.commit_file(record.mask_name, staged_file):
                    labels = segmentation.labels
        if labels is None:
            record, labels = self._measure_mask(record)
        writers = {}
        if segmentation.probabilities is not None:
            writers[PROBABILITIES_DIRECTORY] = partial(
                mask_writer.write_probabilities, probabilities=segmentation.probabilities, legend=self.legend
            )
        self._write_other_files(record, labels, writers)

    def update_result(self, record: ManifestRecord) -> None:
        """Measure the existing mask of `record`, and write the derived files that are missing or stale."""
        image_path = self.manifest.resolve_source_path(record)
        derived_names = build_file_names(record.stem, select_writer(image_path))
        names = record.names | {kind: derived_names[kind] for kind in self.task.kinds}
        new_record, labels = self._measure_mask(record.model_copy(update={"names": names}))
        current_kinds = [
            kind
            for kind in self.task.kinds
            if new_record.derivation == record.derivation
            and names[kind] in record.files
            and self.manifest.compute_checksum(names[kind]) == record.files[names[kind]]
        ]
        self._write_other_files(new_record, labels, {}, current_kinds)

    def _build_derivation(
        self, mask_checksum: str, corrected_pixels: dict[int, int] | None = None
    ) -> Derivation:
        return Derivation(
            version=DERIVATION_VERSION,
            mask_checksum=mask_checksum,
            object_options=self.task.object_options,
            corrected_pixels=corrected_pixels,
        )

    def _measure_mask(self, record: ManifestRecord) -> tuple[ManifestRecord, LazyArray]:
        """Read the mask file of `record`. Return the record with its new derivation, and the labels."""
        result = StoredResult(self.manifest, record, self.legend)
        # The checksum is computed first, so that a correction that is saved meanwhile is measured next time.
        checksum = self.manifest.compute_checksum(record.mask_name) or ""
        labels, corrected_pixels = result.open_labels(), None
        if checksum not in self.manifest.checksums:
            _check_correction(result, labels)
            corrected_pixels = count_labels(labels)
        record = record.model_copy(update={"derivation": self._build_derivation(checksum, corrected_pixels)})
        self.manifest.add_record(record)
        return record, labels

    def _write_other_files(
        self,
        record: ManifestRecord,
        labels: LazyArray,
        writers: Mapping[str, OutputFileWriter],
        current_kinds: Collection[str] = (),
    ) -> None:
        """Write the kinds in `writers`, and the derived ones except `current_kinds`, whose files are reused.

        Raise the first error after trying them all.
        """
        self.record = record
        if kinds := [kind for kind in self.task.kinds if kind not in current_kinds]:
            image_path = self.manifest.resolve_source_path(record)
            derived_files = DerivedFiles(
                image_path,
                record.summary.image,
                labels,
                self.legend,
                self.task.object_options,
                self.channel_names if record.recipe.match_channels else (),
                self.manifest.root / record.names[INSTANCE_MAPS_DIRECTORY]
                if INSTANCE_MAPS_DIRECTORY in current_kinds
                else None,
            )
            writers = {**writers, **{kind: derived_files.get_writer(kind) for kind in kinds}}
        errors, staged_files = [], {}
        with ExitStack() as exit_stack:
            for kind, writer in writers.items():
                try:
                    staging = self.output_directory.stage_file(name := record.names[kind], writer)
                    staged_files[name] = exit_stack.enter_context(staging)
                except InputError as error:
                    errors.append(error)
            if staged_files:
                self.record = self._record_files(record, staged_files)
            for name, staged_file in staged_files.items():
                try:
                    if not self.output_directory.commit_file(name, staged_file):
                        tqdm.write(f"Kept your edited {self.manifest.root / name}; delete it to update it.")
                except InputError as error:
                    errors.append(error)
        if errors:
            raise errors[0]

    def _record_files(self, record: ManifestRecord, staged_files: Mapping[str, StagedFile]) -> ManifestRecord:
        """Append `record` with `staged_files` before they are committed, so that a missing one is noticed."""
        checksums = {name: staged_file.checksum for name, staged_file in staged_files.items()}
        record = record.model_copy(update={"files": record.files | checksums})
        self.manifest.add_record(record)
        return record


def _check_correction(result: StoredResult, labels: LazyArray) -> None:
    """Raise `InputError` if the corrected `labels` have another size than the image, or lose a class."""
    result.check_mask_shape(labels.shape)
    if mask_legend := result.record.mask_legend:
        table = match_classes(mask_legend, result.legend)
        stored_labels = count_labels(StoredResult(result.manifest, result.record, mask_legend).open_labels())
        if names := [mask_legend.names[label] for label in stored_labels if table[label] == UNLABELLED]:
            raise InputError(
                f"{result.mask_path}: contains {format_list(names)}, which this model lacks; "
                f"{INVALID_MASK_ADVICE}"
            )
