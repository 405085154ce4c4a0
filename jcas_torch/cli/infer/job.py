"""The infer.py job: it segments and scores each pending image, then writes the aggregate files."""

import errno
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from itertools import filterfalse, repeat
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from jcas_torch.cli.config import InferOptions
from jcas_torch.cli.devices import use_device
from jcas_torch.cli.infer.derived_files import resolve_split_classes
from jcas_torch.cli.infer.inputs import find_inputs, find_styles
from jcas_torch.cli.infer.matching import ImageTask, get_record_source
from jcas_torch.cli.infer.multiprocess import segment_images_in_parallel
from jcas_torch.cli.infer.output_directory import (
    METRICS_FILE,
    OBJECTS_FILE,
    OutputDirectory,
    build_file_names,
    build_output_stems,
)
from jcas_torch.cli.infer.planning import InferencePlan, InferencePlanner
from jcas_torch.cli.infer.writers import ResultWriter
from jcas_torch.data.results.manifest import SUMMARY_FILE, CacheKey, ManifestRecord, ObjectOptions
from jcas_torch.data.results.reader import StoredResult, adopt_converted_masks
from jcas_torch.errors import InputError
from jcas_torch.inference.batch import FileResult, open_source
from jcas_torch.inference.errors import skip_on_error, translate_memory_errors
from jcas_torch.inference.source import FileSource, SegmentationOptions
from jcas_torch.io.lazy_array import LazyArray
from jcas_torch.io.registry import select_writer
from jcas_torch.reporting.csv_files import format_novelty_note, join_tables, write_summary
from jcas_torch.runtime.distributed import SINGLE_PROCESS, DistributedContext
from jcas_torch.segmenter import Segmenter
from jcas_torch.utils.filesystem import add_path_to_errors, compute_digest, format_count, format_list
from jcas_torch.utils.progress import track_progress

if TYPE_CHECKING:
    from jcas_torch.cli.infer.scoring import ImageScore, Scorer


class ImageOutcome(NamedTuple):
    """The per-image data that is retained after the output files are written."""

    record: ManifestRecord | None = None
    """The updated record, if the image's mask was written or measured."""
    is_segmented: bool = False
    score: "ImageScore | None" = None
    failed: bool = True


def run_inference_job(options: InferOptions) -> None:
    with use_device(options.device) as (device, ranks):
        InferenceJob(options, Segmenter.load(options.checkpoint).to(device), ranks).process_inputs()


class InferenceJob:
    """The input images of one infer.py command, with their output directory and manifest."""

    def __init__(self, options: InferOptions, model: Segmenter, ranks: DistributedContext) -> None:
        self.options, self.model, self.ranks = options, model, ranks
        self.segmentation_options = SegmentationOptions(
            "probabilities" if options.probabilities else "confidence",
            options.resample,
            options.match_channels,
        )
        input_directory, paths = ranks.run_on_rank_zero(partial(find_inputs, options.input, options.masks))
        styles = find_styles(model.styles, options.styles, input_directory, paths)
        self.object_options = ObjectOptions(
            split_labels=resolve_split_classes(model.legend, options.split), min_size=options.min_size
        )
        self.scorer: Scorer | None = None
        if options.masks:
            # Imported lazily, to reduce the start-up time of a command without `masks`.
            from jcas_torch.cli.infer import scoring

            self.scorer = scoring.Scorer(options, model.legend, self.object_options, input_directory, paths)
        self.output_directory = OutputDirectory(options.output, ranks.rank)
        self.manifest = self.output_directory.manifest
        model_digest = compute_digest(options.checkpoint)
        relative_paths = [path.relative_to(input_directory) for path in paths]
        self.tasks: dict[Path, ImageTask] = {}
        for path, relative_path, stem in zip(
            paths, relative_paths, build_output_stems(relative_paths), strict=True
        ):
            mask_writer = select_writer(path, options.mask_format)
            cache_key = CacheKey(
                model=model_digest,
                style=styles.get(path),
                resample=options.resample,
                match_channels=options.match_channels,
            )
            self.tasks[path] = ImageTask(
                image_name=relative_path.as_posix(),
                source=get_record_source(path, options.output),
                stem=stem,
                file_names=build_file_names(stem, mask_writer),
                cache_key=cache_key,
                mask_writer=mask_writer,
            )
        self.plan = InferencePlan(has_objects=False)
        self.records: dict[str, ManifestRecord] = {}
        """The latest record of each image in the output directory, by image name."""
        self.segmented_count = self.failed_count = 0

    def process_inputs(self) -> None:
        for extractor in self.model.extractors.values():
            extractor.load_resources()  # A failed download then raises once, not once per image.
        self.plan = self.ranks.run_on_rank_zero(self._prepare_output)
        if self.ranks.rank:
            self.manifest.load_entries()  # Only now, because rank 0 may have rewritten the manifest.
        self.records = {record.summary.image: record for record in self.plan.records}
        for outcome in self._iter_outcomes():
            self.failed_count += outcome.failed
            if outcome.record:
                self.records[outcome.record.summary.image] = outcome.record
                self.segmented_count += outcome.is_segmented
            if self.scorer and outcome.score is not None:
                self.scorer.add_score(outcome.score)
        self.ranks.run_on_rank_zero(self._finalize_output)

    def _iter_outcomes(self) -> Iterator[ImageOutcome]:
        """Segment the pending images, then measure and score the others. Every rank gets every outcome."""
        pending_paths = self.plan.pending_paths
        in_memory_paths = list(filterfalse(self._is_large_image, pending_paths))
        outcomes = self.ranks.map_items(self._process_images, in_memory_paths)
        yield from track_progress(outcomes, "Segmenting", len(in_memory_paths))
        for path in filter(self._is_large_image, pending_paths):
            yield self._process_image(path, self.ranks)
        pending_names = {self.tasks[path].image_name for path in pending_paths}
        stale_names = sorted(self.plan.derivation_tasks.keys() - pending_names)
        outcomes = self.ranks.map_items(partial(map, self._update_result), stale_names)
        yield from track_progress(outcomes, "Measuring", len(stale_names))
        if self.scorer:
            completed_paths = sorted(self.tasks.keys() - pending_paths)
            outcomes = self.ranks.map_items(partial(map, self._score_existing_mask), completed_paths)
            yield from track_progress(outcomes, "Scoring", len(completed_paths))

    def _prepare_output(self) -> InferencePlan:
        """Plan the job, and first delete outdated files, so that an interruption leaves consistent output."""
        directory, legend = self.output_directory, self.model.legend
        self.manifest.load_entries()
        adopt_converted_masks(self.manifest)
        plan = InferencePlanner(directory, self.tasks, self.options, legend, self.object_options).build_plan()
        if (plan.outdated_files or plan.moves) and len(plan.pending_paths) == len(self.tasks):
            self._require_compatible_image()
        aggregate_files = [SUMMARY_FILE, METRICS_FILE, OBJECTS_FILE]
        if plan.outdated_files or plan.moves or len(plan.records) < len(self.manifest.records):
            for name in [*aggregate_files, *plan.outdated_files]:
                # The error recurs, and is then counted, if a new file has to replace this one.
                with skip_on_error(directory.root / name):
                    directory.remove_generated_files([name])
        pending_files = (name for path in plan.pending_paths for name in self.tasks[path].file_names.values())
        derived_files = (
            name
            for record in plan.records
            if record.summary.image in plan.derivation_tasks
            for name in record.names.values()
        )
        directory.remove_staged_files([*aggregate_files, *pending_files, *derived_files])
        # Every moved file is detached first, so that images can swap names, and so that an interruption
        # cannot leave a correction under the record of another image.
        detached_names = {name: directory.detach_file(name) for name in plan.moves}
        for record in plan.records:
            for checksum in filter(None, record.files.values()):
                self.manifest.add_checksum(checksum)
        self.manifest.replace_records(plan.records, legend)
        for name, new_name in plan.moves.items():
            if not (new_name and directory.move_file(detached_names[name], new_name)):
                print(f"Moved your {name} to {detached_names[name]}, because another image now has its name.")
        return plan

    def _process_images(self, paths: Sequence[Path]) -> Iterator[ImageOutcome]:
        """Segment the images in `paths` on this rank, and yield one outcome for each, in any order."""
        flat_tasks = {
            path: self.tasks[path] for path in paths if not self.tasks[path].mask_writer.header.stack
        }
        results = segment_images_in_parallel(
            self.model, self.options.checkpoint, self.segmentation_options, flat_tasks
        )
        skipped_count = len(flat_tasks)
        for outcome in map(self._write_result, results):
            skipped_count -= 1
            yield outcome
        yield from repeat(ImageOutcome(), skipped_count)
        yield from (self._process_image(path) for path in paths if path not in flat_tasks)

    def _is_large_image(self, path: Path) -> bool:
        return self.tasks[path].mask_writer.header.is_large

    def _process_image(self, path: Path, ranks: DistributedContext = SINGLE_PROCESS) -> ImageOutcome:
        """Segment one image on all `ranks`. Rank 0 writes the files or reports the error."""
        result = None
        with suppress(InputError) if ranks.rank else skip_on_error(path):
            source = self._open_source(path)
            digest = ranks.run_on_rank_zero(partial(compute_digest, path))
            result = FileResult(path, digest, source.segment_image(ranks))
        return ranks.run_on_rank_zero(partial(self._write_result, result)) if result else ImageOutcome()

    def _update_result(self, image_name: str) -> ImageOutcome:
        """Measure the existing mask of the image `image_name`, and write its derived files."""
        record, failed = self.records[image_name], True
        writer = ResultWriter(self.output_directory, self.model, self.plan.derivation_tasks[image_name])
        with _skip_on_write_error(self.manifest.resolve_source_path(record)):
            writer.update_result(record)
            failed = False
        return ImageOutcome(writer.record, failed=failed)

    def _score_existing_mask(self, path: Path) -> ImageOutcome:
        """Score the image `path` with the mask that an earlier run wrote."""
        with skip_on_error(path):
            result = StoredResult(self.manifest, self.records[self.tasks[path].image_name], self.model.legend)
            return self._score_labels(path, result.open_labels())
        return ImageOutcome()

    def _require_compatible_image(self) -> None:
        """Raise `InputError` if the model accepts no image, so that a wrong checkpoint deletes no results."""
        errors = []
        for path in self.tasks:
            try:
                with add_path_to_errors(path), translate_memory_errors():
                    self._open_source(path).check_compatibility()
                return
            except InputError as error:
                errors.append(error)
        raise InputError(
            f"{errors[0]}. No image can be segmented, so {self.output_directory.root} is unchanged"
        )

    def _open_source(self, path: Path) -> FileSource:
        return open_source(self.model, path, self.tasks[path].cache_key.style, self.segmentation_options)

    def _write_result(self, result: FileResult) -> ImageOutcome:
        task, outcome = self.tasks[result.path], ImageOutcome()
        writer = ResultWriter(self.output_directory, self.model, self.plan.derivation_tasks[task.image_name])
        with _skip_on_write_error(result.path):
            writer.write_prediction(result, task)
            outcome = self._score_labels(result.path, result.segmentation.labels)
        return outcome._replace(record=writer.record, is_segmented=True)

    def _score_labels(self, path: Path, labels: LazyArray) -> ImageOutcome:
        return ImageOutcome(
            score=self.scorer.score_labels(path, labels) if self.scorer else None, failed=False
        )

    def _finalize_output(self) -> None:
        """Write the aggregate files and print the summary. Then raise `InputError` if any image failed."""
        options, plan, image_count = self.options, self.plan, len(self.tasks)
        records = [record for _, record in sorted(self.records.items()) if record.derivation]
        if self.segmented_count:
            self.output_directory.remove_generated_files([METRICS_FILE])
        if records:
            self._write_summary(records)
            if plan.has_objects:
                self._write_objects(records)
        else:
            self.output_directory.remove_generated_files([SUMMARY_FILE, OBJECTS_FILE])
        if unchanged_count := image_count - len(plan.pending_paths):
            print(f"Kept the masks of {format_count(unchanged_count, 'image')} that did not change.")
        image_names = {task.image_name for task in self.tasks.values()}
        if other_image_count := sum(record.summary.image not in image_names for record in records):
            print(
                f"Kept the results of {format_count(other_image_count, 'image')} outside this input; "
                f"{SUMMARY_FILE} lists them too."
            )
        if plan.unavailable_images:
            print(
                f"The objects, outlines and overlays of {format_list(plan.unavailable_images)} are not "
                "updated, because those images were moved; run infer.py with their new location as input."
            )
        if corrected_masks := [record.mask_name for record in records if record.corrected_summary]:
            print(f"Kept your corrections of {format_list(corrected_masks)}; the results measure them.")
        if self.scorer and self.scorer.has_scores:
            self.scorer.write_scores(self.output_directory)
        if self.failed_count:
            total_count = len(image_names | plan.derivation_tasks.keys())
            raise InputError(f"{self.failed_count} of {format_count(total_count, 'image')} failed")
        if self.scorer and not self.scorer.has_scores:
            raise InputError(f"{options.masks}: nothing is labelled in these images' masks")

    def _write_summary(self, records: Sequence[ManifestRecord]) -> None:
        summaries = [record.summary for record in records if not record.corrected_summary]
        corrected_summaries = [summary for record in records if (summary := record.corrected_summary)]
        self.output_directory.write_aggregate_file(
            SUMMARY_FILE, lambda path: write_summary(path, summaries, self.model.classes, corrected_summaries)
        )
        mask_count_text = f"{self.segmented_count} of {format_count(len(self.tasks), 'mask')}"
        print(f"Wrote {mask_count_text}, and {SUMMARY_FILE}, to {self.options.output}.")
        if summaries:
            print(format_novelty_note(summaries))

    def _write_objects(self, records: Sequence[ManifestRecord]) -> None:
        root = self.output_directory.root
        if not self.options.objects and self.manifest.is_user_file(OBJECTS_FILE):
            print(f"Kept your edited {root / OBJECTS_FILE}; delete it to update it.")
            return
        tables = [root / name for name in map(self.manifest.find_table_name, records) if name]
        self.output_directory.write_aggregate_file(OBJECTS_FILE, partial(join_tables, tables=tables))
        print(f"Wrote the objects of {format_count(len(tables), 'image')} to {root / OBJECTS_FILE}.")


@contextmanager
def _skip_on_write_error(path: Path) -> Iterator[None]:
    """Like `skip_on_error`, except that a full disk stops the job, since every later image would fail too."""
    full_disk_error = None
    with skip_on_error(path):
        try:
            yield
        except InputError as error:
            if getattr(error.__cause__, "errno", None) not in (errno.ENOSPC, errno.EDQUOT):
                raise
            full_disk_error = error
    if full_disk_error:
        raise full_disk_error
