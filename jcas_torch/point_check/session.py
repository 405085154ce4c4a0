"""The point check of one output directory: its sample, its answers and its estimates."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from itertools import count
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jcas_torch.data.results.mask_file import count_labels
from jcas_torch.data.results.reader import StoredResult, read_results
from jcas_torch.errors import InputError
from jcas_torch.io.raster import NO_HEADER
from jcas_torch.io.registry import read_header, try_read_header
from jcas_torch.measurement.scale import get_measurement_scale
from jcas_torch.point_check.answer_table import CHECKS_FILE, AnswerTable
from jcas_torch.point_check.design import DESIGN_FILE, SampleDesign, SamplingFrame
from jcas_torch.point_check.estimator import (
    OUTSIDE,
    UNSURE,
    FractionEstimates,
    count_answers,
    estimate_fractions,
)
from jcas_torch.point_check.strata import SamplePoint
from jcas_torch.reporting.csv_files import escape_formula, write_table
from jcas_torch.utils.filesystem import replace_file_atomically

ESTIMATES_FILE = "estimates.csv"

ESTIMATE_COLUMNS = "group", "class", "fraction", "lower", "upper", "mask_fraction", "point_count"

ROOT_GROUP = "."
"""The name of the group of the images that are in no subdirectory."""


class CheckPoint(NamedTuple):
    point_id: int
    position: SamplePoint
    result: StoredResult


class GroupFrame(NamedTuple):
    """The part of a sampling frame that belongs to one group."""

    group: str
    frame: SamplingFrame
    positions: dict[int, SamplePoint]
    """All points of the frame, by id."""
    results: list[StoredResult | None]
    """The result of each of the frame's images, or None if it is not in the group."""


class GroupEstimate(NamedTuple):
    name: str
    mask_fractions: np.ndarray
    estimates: FractionEstimates | None
    """None until a point has a class."""
    answered_count: int
    skipped_count: int
    """The number of points that are `UNSURE`, or unanswered although a later one is answered."""


class CheckSession:
    """Opens the sample of `output_directory`, and draws and lists the points that it lacks.

    `point_count` and `seed` default to those of the stored design. Without checks.csv, the sample is new.
    """

    def __init__(
        self, output_directory: Path, point_count: int | None = None, seed: int | None = None
    ) -> None:
        legend, results = read_results(output_directory)
        self.directory, self.classes = output_directory, legend.names
        self.checks_path = output_directory / CHECKS_FILE
        self._class_areas = {result: _count_class_pixels(result) for result in results}
        self.results = [result for result in results if self._class_areas[result].any()]
        self._results_by_group: dict[str, list[StoredResult]] = defaultdict(list)
        for result in self.results:
            self._results_by_group[result.group].append(result)
        if not self.results:
            raise InputError(f"{output_directory}: its masks have only no-data pixels")
        stored_design = self.design = SampleDesign.from_directory(output_directory)
        if not self.checks_path.exists():
            seed = stored_design.seed if seed is None else seed
            self.design = SampleDesign(seed=seed, point_count=stored_design.point_count)
        elif not stored_design.frames:
            raise InputError(
                f"{self.checks_path}: its sample, the hidden file {DESIGN_FILE}, is missing; restore that "
                f"file, or move {CHECKS_FILE} away to draw a new sample"
            )
        self._results = self.design.index_results(self.results)
        self._load_table()  # Reject an invalid table before the masks are scanned.
        self._extend_design(point_count or self.design.point_count)
        self._load_table()
        self.points = self._select_points()
        """The points to answer, in order."""
        if self.design != stored_design:
            self.design.write_file(output_directory)
        new_points = [point for point in self.points if point.point_id not in self._table.rows]
        image_names = {point.point_id: point.result.image_name for point in self.points}
        if self._table.update_image_names(image_names) or new_points:
            self._table.add_rows(_format_rows(new_points))
            self._table.write_file()

    def get_answer(self, point: CheckPoint) -> int | None:
        return self._table.get_answer(point.point_id)

    def get_unanswered_points(self) -> list[CheckPoint]:
        return [point for point in self.points if self.get_answer(point) is None]

    def save_answers(self, answers: Mapping[CheckPoint, int]) -> None:
        """Write `answers` to checks.csv. It is read again first, since another program may change it."""
        table = AnswerTable(self.checks_path, self.classes, self._positions)
        table.add_rows(_format_rows([point for point in self.points if point.point_id not in table.rows]))
        for point, answer in answers.items():
            table.set_answer(point.point_id, answer)
        table.write_file()
        self._table = table

    def write_estimates(self) -> list[GroupEstimate]:
        """Estimate every group and write estimates.csv. A group without answers has empty estimates."""
        frames_by_group = defaultdict(list)
        for group_frame in self._iter_group_frames():
            frames_by_group[group_frame.group].append(group_frame)
        groups = [self._estimate_group(group, frames_by_group[group]) for group in sorted(frames_by_group)]
        rows: list[Sequence[str]] = [ESTIMATE_COLUMNS]
        for group in groups:
            for label, name in enumerate(self.classes):
                cells = (
                    [f"{values[label]:.6f}" for values in group.estimates] if group.estimates else [""] * 3
                )
                names = map(escape_formula, (group.name, name))
                rows.append([*names, *cells, f"{group.mask_fractions[label]:.6f}", str(group.answered_count)])
        if any(group.estimates for group in groups) or (self.directory / ESTIMATES_FILE).exists():
            with replace_file_atomically(self.directory / ESTIMATES_FILE) as temporary_path:
                write_table(temporary_path, rows)
        return groups

    def _load_table(self) -> None:
        """Number the points of all frames consecutively from 1, and read their answers."""
        point_ids = count(1)
        self._frame_positions = [
            {next(point_ids): position for position in frame.points} for frame in self.design.frames
        ]
        self._positions = {
            point_id: position
            for positions in self._frame_positions
            for point_id, position in positions.items()
        }
        self._table = AnswerTable(self.checks_path, self.classes, self._positions)

    def _sum_class_areas(self, results: Sequence[StoredResult]) -> np.ndarray:
        return np.sum([self._class_areas[result] for result in results], 0)

    def _allocate_points(self, results: Sequence[StoredResult], point_count: int) -> int:
        """Return the share of a group's `point_count` that is proportional to the area of its `results`."""
        group_area = self._sum_class_areas(self._results_by_group[results[0].group]).sum()
        return round(point_count * self._sum_class_areas(results).sum() / group_area)

    def _extend_design(self, point_count: int) -> None:
        """Draw a frame from each group's images that are in none."""
        frames = list(self.design.frames)
        sampled_results = set(map(self._results.get, self.design.image_keys))
        for results in self._results_by_group.values():
            if new_results := [result for result in results if result not in sampled_results]:
                rng = np.random.default_rng([self.design.seed, len(frames)])
                frames.append(
                    SamplingFrame.from_results(
                        new_results, self._allocate_points(new_results, point_count), rng
                    )
                )
        self.design = self.design.model_copy(update={"frames": tuple(frames), "point_count": point_count})

    def _iter_group_frames(self) -> Iterator[GroupFrame]:
        """Yield each frame once for each group that its images are in now, since they may have been moved."""
        for frame, positions in zip(self.design.frames, self._frame_positions, strict=True):
            results = list(map(self._results.get, frame.images))
            for group in sorted({result.group for result in results if result}):
                group_results = [result if result and result.group == group else None for result in results]
                yield GroupFrame(group, frame, positions, group_results)

    def _select_points(self) -> list[CheckPoint]:
        """Return the prefix of each frame's points that includes its allocation and its listed points."""
        selected_points = []
        for _, frame, positions, results in self._iter_group_frames():
            point_count = self._allocate_points(list(filter(None, results)), self.design.point_count)
            if point_count > frame.capacity:
                raise InputError(
                    f"points: this sample can grow to {frame.capacity}, not {point_count}; "
                    f"move {self.checks_path} away to draw a larger one"
                )
            points = [
                CheckPoint(point_id, position, result)
                for point_id, position in positions.items()
                if (result := results[position.image_index])
            ]
            listed_count = _measure_prefix([point.point_id in self._table.rows for point in points])
            selected_points += points[: max(point_count, listed_count, len(frame.stratum_sizes))]
        return selected_points

    def _estimate_group(self, group: str, group_frames: Sequence[GroupFrame]) -> GroupEstimate:
        sizes: list[int] = []
        counts, answered_count = [], 0
        for _, frame, positions, results in group_frames:
            answers = [
                self._table.get_answer(point_id) if results[position.image_index] else None
                for point_id, position in positions.items()
            ]
            answered_count += sum(answer not in (None, UNSURE) for answer in answers)
            # The points after the last answer are simply not yet sampled. An earlier gap may be selective.
            points = frame.points[: _measure_prefix([answer is not None for answer in answers])]
            labels = [
                (UNSURE if results[point.image_index] else OUTSIDE) if answer is None else answer
                for point, answer in zip(points, answers, strict=False)
            ]
            strata = np.array([point.stratum for point in points], int)
            sizes += frame.stratum_sizes
            counts.append(
                count_answers(strata, np.array(labels, int), len(frame.stratum_sizes), len(self.classes))
            )
        answer_counts, areas = np.concatenate(counts), self._sum_class_areas(self._results_by_group[group])
        estimates = (
            estimate_fractions(np.array(sizes), answer_counts) if answer_counts[:, :OUTSIDE].any() else None
        )
        skipped_count = int(answer_counts[:, UNSURE].sum())
        return GroupEstimate(
            group or ROOT_GROUP, areas / areas.sum(), estimates, answered_count, skipped_count
        )


def _measure_prefix(flags: Sequence[bool]) -> int:
    """Return the length of the shortest prefix that contains every true value of `flags`."""
    return max((index for index, flag in enumerate(flags, 1) if flag), default=0)


def _count_class_pixels(result: StoredResult) -> np.ndarray:
    """Return the pixel count of each class in the mask. Usually the manifest has it."""
    pixel_counts = result.record.summary.pixels
    # A recovered legend omits the classes that were never predicted, so its labels are not the record's.
    if result.is_corrected or not result.manifest.legend:
        labels = result.open_labels()
        result.check_mask_shape(labels.shape)
        pixel_counts = count_labels(labels)
    return np.array([pixel_counts.get(label, 0) for label in range(len(result.legend.names))])


def _format_rows(points: Sequence[CheckPoint]) -> dict[int, dict[str, str]]:
    """Return the cells of each of `points` in checks.csv. No cell reveals the prediction."""

    @cache
    def read_geometry(result: StoredResult) -> tuple[bool, np.ndarray]:
        """Return whether the image is a stack, and the matrix from (row, column, 1) to (x, y)."""
        # A PNG mask, or one that an editor saved, lacks the metadata of its image.
        if (header := try_read_header(path := result.image_path)) == NO_HEADER:
            header = read_header(path := result.mask_path)
        if header.geotags and not header.stack:
            return False, get_measurement_scale(path, header).pixel_to_world
        return bool(header.stack), np.array([(0, 1, 0), (1, 0, 0)])

    has_stack = any(read_geometry(point.result)[0] for point in points)
    rows = {}
    for point_id, position, result in points:
        x, y = read_geometry(result)[1] @ (position.row, position.column, 1)
        rows[point_id] = {
            "point": str(point_id),
            "image": escape_formula(result.image_name),
            **({"slice": str(position.slice_index)} if has_stack else {}),
            "row": str(position.row),
            "column": str(position.column),
            "x": f"{x:.12g}",
            "y": f"{y:.12g}",
            "class": "",
        }
    return rows
