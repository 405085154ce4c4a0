"""checks.csv, with a row for each point. A spreadsheet may have reordered, extended or reformatted it."""

import re
import unicodedata
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from jcas_torch.constants import MAX_CLASSES
from jcas_torch.data.class_table import HEADER_SEARCH_ROWS, parse_csv_tables
from jcas_torch.errors import InputError
from jcas_torch.point_check.estimator import OUTSIDE, UNSURE
from jcas_torch.point_check.strata import SamplePoint
from jcas_torch.reporting.csv_files import escape_formula, write_table
from jcas_torch.utils.filesystem import format_list, read_lines, replace_file_atomically

CHECKS_FILE = "checks.csv"

REQUIRED_COLUMNS = "point", "row", "column", "class"

SPECIAL_ANSWERS = {OUTSIDE: "(outside)", UNSURE: "(unsure)"}
"""The parentheses distinguish them from class names. They are optional if no class has that name."""


class TableRow(NamedTuple):
    cells: list[str]
    answer: int | None
    """A label, `OUTSIDE` or `UNSURE`, or None if the point is unanswered."""


class AnswerTable:
    """The rows of the file at `path`, by point id. Saving keeps the user's own columns and row order."""

    def __init__(self, path: Path, classes: Sequence[str], points: Mapping[int, SamplePoint]) -> None:
        """Read `path` if it exists. `points` has every point of the design, by id."""
        self.path, self._classes, self._points = path, classes, points
        self._answer_texts = dict(enumerate(classes)) | SPECIAL_ANSWERS
        self._title_rows: list[list[str]] = []
        self._header: list[str] = []
        self.rows: dict[int, TableRow] = {}
        if path.exists():
            self._read_rows()

    def get_answer(self, point_id: int) -> int | None:
        return self.rows[point_id].answer if point_id in self.rows else None

    def set_answer(self, point_id: int, answer: int) -> None:
        cells = self.rows[point_id].cells
        cells[self._find_column("class")] = escape_formula(self._answer_texts[answer])
        self.rows[point_id] = TableRow(cells, answer)

    def update_image_names(self, names_by_id: Mapping[int, str]) -> bool:
        """Set the `image` cell of the listed points, if the column exists. Return whether any changed."""
        if "image" not in map(str.casefold, self._header):
            return False
        column_index, has_changed = self._find_column("image"), False
        for point_id in names_by_id.keys() & self.rows.keys():
            cells, name = self.rows[point_id].cells, escape_formula(names_by_id[point_id])
            has_changed |= cells[column_index] != name.strip()
            cells[column_index] = name
        return has_changed

    def add_rows(self, values_by_id: Mapping[int, Mapping[str, str]]) -> None:
        """Append unanswered rows, each given as its cells by column name."""
        for point_id, values in values_by_id.items():
            self._header += [name for name in values if name not in map(str.casefold, self._header)]
            self.rows[point_id] = TableRow([values.get(name.casefold(), "") for name in self._header], None)

    def write_file(self) -> None:
        rows = [self._pad_cells(row.cells) for row in self.rows.values()]
        # Without a BOM, Excel would save a non-ASCII answer in the local code page.
        needs_bom = not "".join(self._classes).isascii()
        with replace_file_atomically(self.path) as temporary_path:
            write_table(temporary_path, [*self._title_rows, self._header, *rows], needs_bom)

    def _pad_cells(self, cells: list[str]) -> list[str]:
        return cells + [""] * (len(self._header) - len(cells))

    def _find_column(self, name: str) -> int:
        return [cell.casefold() for cell in self._header].index(name)

    def _read_rows(self) -> None:
        header_positions = (
            (rows, index)
            for rows in parse_csv_tables(self.path, read_lines(self.path))
            for index, row in enumerate(rows[:HEADER_SEARCH_ROWS])
            if set(map(str.casefold, row)) >= set(REQUIRED_COLUMNS)
        )
        rows, header_index = next(header_positions, ([], None))
        if header_index is None:
            raise InputError(
                f"{self.path}: expected a CSV file with the columns {', '.join(REQUIRED_COLUMNS)}; "
                "restore them, or delete the file to draw a new sample"
            )
        self._title_rows, self._header = rows[:header_index], rows[header_index]
        column_indices = list(map(self._find_column, REQUIRED_COLUMNS))
        for cells in map(self._pad_cells, rows[header_index + 1 :]):
            id_text, row_text, column_text, answer_text = (cells[index] for index in column_indices)
            point_id = self._match_point(id_text, row_text, column_text)
            answer = self._parse_answer(point_id, answer_text) if answer_text else None
            previous_answer = self.get_answer(point_id)
            if previous_answer is None:
                self.rows[point_id] = TableRow(cells, answer)
            elif answer not in (None, previous_answer):
                raise InputError(
                    f"{self.path}: point {point_id} has two rows with different classes; delete one"
                )

    def _match_point(self, id_text: str, row_text: str, column_text: str) -> int:
        """Return the id of the point that a row names, after checking its coordinates."""
        for point_id in _parse_integer(id_text) & self._points.keys():
            point = self._points[point_id]
            if point.row in _parse_integer(row_text) and point.column in _parse_integer(column_text):
                return point_id
        raise InputError(
            f"{self.path}: the sample has no point {id_text!r} at row {row_text!r}, column {column_text!r}; "
            "restore or delete that row or, if the file is from another sample, move it away"
        )

    def _parse_answer(self, point_id: int, text: str) -> int:
        for normalize_text in str, _normalize_name, lambda name: _normalize_name(name).strip("()"):
            answers = [
                answer
                for answer, name in self._answer_texts.items()
                if normalize_text(name) == normalize_text(text)
            ]
            if len(answers) == 1:
                return answers[0]
        if text == "?":
            return UNSURE
        raise InputError(
            f"{self.path}: the class of point {point_id} is {text!r}; expected one of the names "
            f"{format_list(self._answer_texts.values(), MAX_CLASSES + len(SPECIAL_ANSWERS))}"
        )


def _normalize_name(name: str) -> str:
    """Ignore case, spacing, and the apostrophe of `escape_formula`."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().lstrip("'").split())


def _parse_integer(text: str) -> set[int]:
    """Return the integers that a formatted cell may mean. `1.000` is 1 or 1000, depending on the locale."""
    readings = (re.sub(r"[\s.,'’]", "", digits) for digits in (text, re.sub(r"[.,]0+$", "", text)))
    return {int(reading) for reading in readings if re.fullmatch(r"\d{1,18}", reading)}
