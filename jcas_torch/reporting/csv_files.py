"""summary.csv, with the images that most need labels first, and objects.csv, with a row for each object."""

import csv
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, repeat
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

import numpy as np

from jcas_torch.data.results.summary import ImageSummary
from jcas_torch.utils.filesystem import format_count, format_list, wrap_read_errors

if TYPE_CHECKING:  # scikit-image is slow to import, and only `objects=true` needs it.
    from jcas_torch.measurement.properties import ObjectMeasurements
    from jcas_torch.measurement.scale import MeasurementScale

SUMMARY_COLUMNS = (
    "image",
    "class",
    "pixels",
    "share",
    "confidence",
    "uncertainty",
    "novelty",
    "expected_miou",
    "stability",
)


def open_csv(path: Path, mode: str = "r", *, is_ascii: bool = False) -> IO[str]:
    """Open a CSV file as UTF-8 with a BOM, or as ASCII without one if `is_ascii` is true.

    Without a BOM, Excel decodes UTF-8 with the local code page.
    """
    encoding = "ascii" if is_ascii else "utf-8-sig"
    return path.open(mode, encoding=encoding, errors="backslashreplace", newline="")


def escape_formula(cell: str) -> str:
    """Escape `cell` so that a spreadsheet does not evaluate it as a formula."""
    return f"'{cell}" if cell.lstrip().startswith(("=", "+", "-", "@")) else cell


def write_table(path: Path, rows: Sequence[Sequence[str]], needs_bom: bool = False) -> None:
    """Write `rows`, with a BOM if `needs_bom` is true or a cell is not ASCII."""
    with open_csv(path, "w", is_ascii=not needs_bom and all("".join(row).isascii() for row in rows)) as file:
        csv.writer(file).writerows(rows)


def write_summary(
    path: Path,
    summaries: Iterable[ImageSummary],
    classes: Sequence[str],
    corrected_summaries: Sequence[ImageSummary] = (),
) -> None:
    """Write one row for each class in each image. `corrected_summaries` come last, flagged by a column."""
    rows = [list(SUMMARY_COLUMNS)]
    rows += (row for summary in _sort_by_priority(summaries) for row in _format_rows(summary, classes))
    if corrected_summaries:
        rows = [[*row, "0" if index else "corrected"] for index, row in enumerate(rows)]
        rows += ([*row, "1"] for summary in corrected_summaries for row in _format_rows(summary, classes))
    write_table(path, rows)


def _format_rows(summary: ImageSummary, classes: Sequence[str]) -> Iterator[list[str]]:
    total_pixels, uncertainty = sum(summary.pixels.values()), summary.uncertainty
    image_scores = summary.novelty, summary.expected_miou, summary.stability
    for label, pixel_count in summary.pixels.items():
        fractions = pixel_count / total_pixels, summary.expected[label] / pixel_count, uncertainty
        yield [
            escape_formula(summary.image),
            escape_formula(classes[label]),
            str(pixel_count),
            *map("{:.6f}".format, fractions),
            *("" if score is None else f"{score:.3f}" for score in image_scores),
        ]


def format_novelty_note(summaries: Sequence[ImageSummary]) -> str:
    """Return a sentence that reports how many images are unlike the training images."""
    if any(summary.pixels for summary in summaries) and all(summary.novelty is None for summary in summaries):
        return "This model cannot tell which images are unlike its training images; train it again for that."
    names = [summary.image for summary in _sort_by_priority(summaries) if summary.is_novel]
    count = f"{len(names)} of {format_count(len(summaries), 'image')} {'is' if len(names) == 1 else 'are'}"
    advice = f": {format_list(names)}. Check their masks, or label some and train again" if names else ""
    return f"{count} unlike the training images{advice}."


def _sort_by_priority(summaries: Iterable[ImageSummary]) -> list[ImageSummary]:
    """Sort the novel images first, by descending novelty, then the others by ascending expected mIoU."""

    def compute_priority(summary: ImageSummary) -> tuple[float, ...]:
        # The summaries in older manifests have only an uncertainty.
        scores = (1 if score is None else score for score in (summary.expected_miou, summary.stability))
        return summary.is_novel * (summary.novelty or 0), *(-score for score in scores), summary.uncertainty

    return sorted(summaries, key=compute_priority, reverse=True)


def write_objects(
    path: Path,
    image_name: str,
    classes: Sequence[str],
    time_points: Sequence["ObjectMeasurements"],
    scale: "MeasurementScale",
) -> None:
    """Write one image's table. `time_points` holds the object measurements of each time point."""
    with open_csv(path, "w", is_ascii="".join([image_name, *classes]).isascii()) as file:
        writer = csv.writer(file)
        for time_index, measurements in enumerate(time_points):
            time_column = {"time": repeat(time_index)} if len(time_points) > 1 else {}
            columns = (
                {"image": repeat(escape_formula(image_name))}
                | time_column
                | _build_columns(classes, measurements, scale)
            )
            if not time_index:
                writer.writerow(columns)
            writer.writerows(zip(*columns.values(), strict=False))


def join_tables(path: Path, tables: Sequence[Path]) -> None:
    """Concatenate the CSV files `tables` into `path`, with the union of their columns."""
    headers = list(map(_read_header_line, tables))
    rows = csv.reader(header.removeprefix("\N{BOM}") for header in headers)
    names = dict.fromkeys(chain.from_iterable(rows))
    with open_csv(path, "w", is_ascii=all(map(str.isascii, headers))) as file:
        writer = csv.DictWriter(file, names, extrasaction="ignore")
        writer.writeheader()
        for table in tables:
            writer.writerows(_read_rows(table))


def _build_columns(
    classes: Sequence[str], measurements: "ObjectMeasurements", scale: "MeasurementScale"
) -> dict[str, Any]:
    names, object_count = list(map(escape_formula, classes)), len(measurements.pixel_counts)
    position = scale.pixel_to_world @ np.column_stack([measurements.centroids, np.ones(object_count)]).T
    length_factors = np.sqrt(measurements.relative_areas)
    index_names = ("slice", "row", "column")[-len(position) :]
    return {
        "object": range(1, object_count + 1),
        "class": (names[label] for label in measurements.labels),
        **{
            name: _format_numbers(coordinates, 12) for name, coordinates in zip("xyz", position, strict=False)
        },
        **_compute_shape_columns(measurements, scale),
        "pixels": measurements.pixel_counts,
        **{
            name: _format_numbers(coordinates, 9)
            for name, coordinates in zip(index_names, measurements.centroids.T, strict=True)
        },
        "at_edge": measurements.touches_edge.astype(int),
        "thickness": _format_numbers(measurements.mean_thicknesses * length_factors, 5),
        "max_thickness": _format_numbers(measurements.max_thicknesses * length_factors, 5),
        **{
            f"mean_{channel}": _format_numbers(means)
            for channel, means in enumerate(measurements.mean_intensities.T, 1)
        },
    }


def _compute_shape_columns(measurements: "ObjectMeasurements", scale: "MeasurementScale") -> dict[str, Any]:
    """Return the size and shape columns, which differ between 2-D and 3-D."""
    size = measurements.pixel_counts * measurements.relative_areas * np.prod(scale.spacing)
    length_factors = np.sqrt(measurements.relative_areas)
    boundary_size = measurements.compute_perimeters(scale.spacing) * length_factors
    minor, *middle, major = measurements.compute_axis_lengths(scale.spacing).T * length_factors
    if not middle:
        axis_ratio = np.divide(minor, major, out=np.ones_like(major), where=major > 0)
        return {
            "area": _format_numbers(size, 10),
            "unit": repeat(scale.unit),
            "perimeter": _format_numbers(boundary_size),
            "diameter": _format_numbers(np.sqrt(4 * size / np.pi)),
            "major_axis": _format_numbers(major),
            "minor_axis": _format_numbers(minor),
            "eccentricity": _format_numbers(np.sqrt(1 - axis_ratio**2)),
            "circularity": _format_numbers(np.minimum(1, 4 * np.pi * size / boundary_size**2)),
        }
    diameter = np.cbrt(6 * size / np.pi)
    return {
        "volume": _format_numbers(size, 10),
        "unit": repeat(scale.unit),
        "surface": _format_numbers(boundary_size),
        "diameter": _format_numbers(diameter),
        "major_axis": _format_numbers(major),
        "middle_axis": _format_numbers(middle[0]),
        "minor_axis": _format_numbers(minor),
        "sphericity": _format_numbers(np.minimum(1, np.pi * diameter**2 / boundary_size)),
    }


def _format_numbers(values: np.ndarray, digits: int = 7) -> Iterator[str]:
    return (f"{value:.{digits}g}" for value in values)


def _read_header_line(table: Path) -> str:
    """Return the first line of `table`, including the BOM that marks non-ASCII content."""
    with wrap_read_errors(table), table.open(encoding="utf-8", errors="backslashreplace") as file:
        return file.readline()


def _read_rows(table: Path) -> Iterator[dict[str, str]]:
    with wrap_read_errors(table), open_csv(table) as file:
        yield from csv.DictReader(file)
