"""Class tables (classes.txt, CVAT's labelmap.txt and CSV files), and the naming of class codes with them."""

import csv
import re
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from jcas_torch.constants import MAX_CLASSES, UNLABELLED
from jcas_torch.data.class_list import TOTAL_PATTERN, parse_class_lines
from jcas_torch.data.masks.reader import COLOUR_FLAG, decode_colour, encode_colours, format_code
from jcas_torch.errors import InputError
from jcas_torch.io.legend import MAX_CLASS_VALUE, Colour, Legend
from jcas_torch.utils.filesystem import find_child, format_list, read_lines, wrap_read_errors

UNLABELLED_NAMES = {"unlabelled", "unlabeled", "ignore", "__ignore__"}
"""Names that mark pixels as unlabelled. "Void" is not one: in materials it is a class."""

PLACEHOLDER_NAME_PATTERN = r"Label \d+"
"""The rows that ITK-SNAP creates by default. They are classes only if a mask uses them."""

CLASS_LIST_FILENAMES = ("classes.txt", "class_names.txt", "labels.txt")

HEADER_SEARCH_ROWS = 10
"""Number of leading rows of a CSV file that are searched for the header."""

HEADER_SEARCH_CHARACTERS = 1 << 14
"""Number of leading characters of a CSV file that are searched for the header."""

COLUMN_ALIASES = {
    "name": ("name", "class name", "label name", "class", "label", "category"),
    "r": ("r", "red"),
    "g": ("g", "green"),
    "b": ("b", "blue"),
    "value": ("value", "pixel value", "id", "class id", "index"),
}

BACKGROUND_NAME = "background"
FOREGROUND_NAME = "foreground"
"""The name of the second class of a binary mask, and of unnamed outlines."""

NO_CLASS_CODE = -1

MAX_ADVISED_CODES = 16
"""The maximum number of codes in an option that an error message suggests."""

FileFinder = Callable[[Collection[int]], object]
"""Returns a file that contains any of the given codes, for an error message."""


@dataclass(frozen=True)
class ClassTable:
    path: Path
    names: Sequence[str]
    colours: Sequence[Colour] = ()
    values: Sequence[int] = ()

    def __post_init__(self) -> None:
        if not 1 <= len(self.names) <= MAX_CLASSES:
            raise InputError(
                f"{self.path}: lists {len(self.names)} classes; the limits are 1 and {MAX_CLASSES}"
            )
        for column in (self.names, self.colours, self.values):
            if duplicates := [entry for entry, count in Counter(column).items() if count > 1]:
                raise InputError(f"{self.path}: lists {format_list(duplicates)} more than once")

    @property
    def colour_codes(self) -> dict[int, int]:
        """The colour code of each row, keyed by the row's value or else its index."""
        rows = self.values or range(len(self.names))
        return {row: int(encode_colours(colour)) for row, colour in zip(rows, self.colours, strict=False)}

    def infer_codes(self, codes: list[int], ignored_codes: set[int], first_value: int) -> list[int]:
        """Return the code of each row, given the sorted `codes` of the classes in the masks."""
        colour_codes, name_count = list(self.colour_codes.values()), len(self.names)
        has_colours = max(codes, default=0) >= COLOUR_FLAG
        if colour_codes and (has_colours or set(codes) <= set(colour_codes)):
            return colour_codes
        if self.values and not has_colours:
            return list(self.values)
        if self.names[0].casefold() in UNLABELLED_NAMES:
            first_value = 0
        elif name_count == len(codes):
            return codes
        elif codes and codes[0] > 0 and codes[-1] == name_count:
            first_value = 1
        # With scribbles, 0 has no row in the table unless the first name marks it as unlabelled.
        if name_count == len(named_codes := {*codes, *ignored_codes} - set(range(first_value))):
            return sorted(named_codes, key=decode_colour)
        if has_colours:
            raise InputError(
                f"{self.path}: has {name_count} names, but the masks have {len(codes)} colours, "
                f"{format_list(map(format_code, codes))}; give each name its colour in a classes.csv "
                "of name,r,g,b"
            )
        return list(range(first_value, first_value + name_count))

    def describe_unnamed_codes(self, codes: Sequence[int]) -> str:
        """Return the cause and advice of the error for a mask with `codes` that no row names."""
        remedy = "snap=true to take the nearest colour" if self.colours else "merge=true to merge objects"
        return (
            f"the {len(self.names)} classes in {self.path.name} leave no name for "
            f"{format_list(map(format_code, codes))}; list every class there, the background too, or set "
            f"{format_unlabelled_option(codes)} to leave it out, or dataset.{remedy}"
        )


def format_unlabelled_option(codes: Sequence[int]) -> str:
    return f"dataset.unlabelled=[{','.join(map(format_code, codes[:MAX_ADVISED_CODES]))}]"


def read_class_table(root: Path) -> ClassTable | None:
    """Read the class table in `root`, if any. A table with colours takes precedence over a list of names."""
    if path := find_child(root, "labelmap.txt"):
        return _read_labelmap(path)
    csv_paths = (path for path in sorted(root.iterdir()) if re.fullmatch(r"[^.].*\.[ct]sv", path.name, re.I))
    tables = [table for path in csv_paths if (table := _read_csv_table(path))]
    if len(tables) > 1:
        raise InputError(
            f"{root}: {format_list(table.path.name for table in tables)} each name the classes; keep one"
        )
    if tables:
        return tables[0]
    return _read_names(path) if (path := find_child(root, *CLASS_LIST_FILENAMES)) else None


def _remove_comments(lines: Sequence[str]) -> list[str]:
    return [line for line in lines if not re.match(r"#(\s|$)", line)]


def _read_names(path: Path) -> ClassTable:
    """Read a text file with one class per line, or with the columns of a CSV class table."""
    lines = read_lines(path)
    records = _parse_class_records(path, lines, has_table_name=True)
    return _build_table(path, records or parse_class_lines(_remove_comments(lines)))


def _read_labelmap(path: Path) -> ClassTable:
    """Read CVAT's labelmap, whose lines have the form `name:r,g,b:parts:actions`."""
    names, colours = [], []
    for line in _remove_comments(read_lines(path)):
        if row := re.fullmatch(r"(.+?)\s*:([^:,]+),([^:,]+),([^:,]+)(:.*)?", line):
            names.append(row[1])
            colours.append(_parse_colour(path, row.group(2, 3, 4)))
        elif not line.startswith("#"):
            raise InputError(f"{path}: {line!r} is not of the form name:r,g,b::")
    return ClassTable(path, names, colours)


def parse_csv_records(
    path: Path,
    lines: Sequence[str],
    column_aliases: Mapping[str, Sequence[str]],
    required_columns: Collection[set[str]],
    is_headerless: Callable[[list[list[str]]], bool],
) -> list[dict[str, str]] | None:
    """Parse the `lines` of `path` with a comma, a semicolon or a tab as the delimiter.

    Args:
        column_aliases: The header texts of each column, in order of precedence.
        required_columns: A row is the header if it has all the columns in one of these sets.
        is_headerless: Returns whether rows without a header have the columns in `column_aliases` order.

    Returns:
        The cells of each non-blank data row by column, or None if no delimiter gives the columns.
    """
    tables = parse_csv_tables(path, lines)
    for rows in tables:
        for start, header in enumerate(rows[:HEADER_SEARCH_ROWS], 1):
            texts = [cell.casefold().replace("_", " ") for cell in header]
            column_indices = {
                column: texts.index(alias)
                for column, aliases in column_aliases.items()
                for alias in aliases[::-1]
                if alias in texts
            }
            if any(column_indices.keys() >= columns for columns in required_columns):
                return _select_columns(rows[start:], column_indices)
    for rows in tables:
        if rows and is_headerless(rows):
            return _select_columns(rows, dict(zip(column_aliases, range(len(rows[0])), strict=False)))
    return None


def parse_csv_tables(path: Path, lines: Sequence[str]) -> list[list[list[str]]]:
    """Return the non-blank rows of `lines` for each of the delimiters comma, semicolon and tab."""
    return [_parse_csv_rows(path, lines, delimiter) for delimiter in ",;\t"]


def _parse_csv_rows(path: Path, lines: Sequence[str], delimiter: str) -> list[list[str]]:
    rows = csv.reader([line + " " for line in lines], delimiter=delimiter, skipinitialspace=True)
    with wrap_read_errors(path):
        return [[cell.strip() for cell in row] for row in rows if "".join(row).strip()]


def _select_columns(rows: list[list[str]], column_indices: Mapping[str, int]) -> list[dict[str, str]]:
    return [
        {column: row[index] if index < len(row) else "" for column, index in column_indices.items()}
        for row in rows
    ]


def _read_csv_table(path: Path) -> ClassTable | None:
    """Read the CSV class table `path`. Return None if neither name nor content identifies it as one."""
    has_table_name = bool(re.search("class|colou?r|palette|label_?map", path.stem, re.I))
    # An unrelated CSV file may have any size and encoding, so only its leading lines are inspected.
    if not has_table_name and _parse_class_records(path, _read_leading_lines(path), has_table_name) is None:
        return None
    if (records := _parse_class_records(path, read_lines(path), has_table_name)) is None:
        raise InputError(f"{path}: a class table needs the columns name,r,g,b or name,value")
    return _build_table(path, records)


def _build_table(path: Path, records: Sequence[Mapping[str, str]]) -> ClassTable:
    for record in records:
        if not all(record.values()):
            raise InputError(
                f"{path}: the row {','.join(record.values())!r} lacks one of {', '.join(record)}"
            )
    return ClassTable(
        path,
        [record["name"] for record in records],
        [
            _parse_colour(path, [record[key] for key in "rgb"])
            for record in records
            if record.keys() >= set("rgb")
        ],
        [_parse_integer(path, record["value"], MAX_CLASS_VALUE) for record in records if "value" in record],
    )


def _read_leading_lines(path: Path) -> list[str]:
    with wrap_read_errors(path), path.open(encoding="utf-8-sig", errors="replace") as file:
        return file.read(HEADER_SEARCH_CHARACTERS).splitlines()


def _parse_class_records(
    path: Path, lines: Sequence[str], has_table_name: bool
) -> list[dict[str, str]] | None:
    def is_headerless(rows: list[list[str]]) -> bool:
        is_colour_row = len(rows[0]) == 4 and all(map(str.isdecimal, rows[0][1:]))
        return is_colour_row and (has_table_name or "label" in path.stem)

    required_columns = [{"name", "r", "g", "b"}] + ([{"name", "value"}] if has_table_name else [])
    records = parse_csv_records(
        path, _remove_comments(lines), COLUMN_ALIASES, required_columns, is_headerless
    )
    # A spreadsheet's summary row may have its caption in any column, and then lack a name.
    if records and (
        any(re.fullmatch(TOTAL_PATTERN, cell) for cell in records[-1].values())
        or not any(records[-1].values())
    ):
        records.pop()
    return records


def _parse_colour(path: Path, cells: Sequence[str]) -> Colour:
    red, green, blue = (_parse_integer(path, cell, 255) for cell in cells)
    return red, green, blue


def _parse_integer(path: Path, cell: str, max_value: int) -> int:
    integer_match = re.fullmatch(r"\s*\+?(\d{1,9})([.,]0{1,2})?\s*", cell)
    if not integer_match or int(integer_match[1]) > max_value:
        raise InputError(f"{path}: {cell.strip()!r} is not an integer from 0 to {max_value}")
    return int(integer_match[1])


def assign_labels[K](
    codes: Mapping[K, int],
    ignored_codes: Collection[int],
    merge: bool | None,
    name_classes: Callable[[set[int]], dict[int, str]],
) -> tuple[dict[int, str], dict[K, int]]:
    """Return the class names by code, and the label of each key of `codes`.

    Args:
        codes: The code of each mask value or shape name, or `NO_CLASS_CODE`.
        ignored_codes: The codes that are `UNLABELLED`.
        merge: Whether all other non-zero codes become 1.
        name_classes: Returns the names by code, in label order, given the codes that remain. A code that it
            omits is `UNLABELLED`.
    """
    class_codes = {
        key: min(code, 1) if merge else code
        for key, code in codes.items()
        if code != NO_CLASS_CODE and code not in ignored_codes
    }
    names = name_classes(set(class_codes.values()))
    labels = {code: label for label, code in enumerate(names)}
    return names, {key: labels.get(class_codes.get(key, NO_CLASS_CODE), UNLABELLED) for key in codes}


def assign_class_names(
    used_codes: set[int],
    ignored_codes: set[int],
    table: ClassTable | None,
    first_value: int,
    find_file_with_codes: FileFinder,
) -> dict[int, str]:
    """Return the class names by code, in label order. `table` may add classes that are not in `used_codes`.

    `ignored_codes` occur in the masks but are not classes, although `table` may name them.
    Values are numbered from `first_value`.
    """
    has_colours = max(used_codes, default=0) >= COLOUR_FLAG
    codes = sorted(used_codes, key=decode_colour)
    if len(codes) > MAX_CLASSES:
        raise InputError(
            f"{find_file_with_codes(codes[-1:])}: the masks have {len(codes)} values, over the limit of "
            f"{MAX_CLASSES} classes; set dataset.merge=true for instance ids, or dataset.snap=true if they "
            "are blurred"
        )
    if oversized_codes := [code for code in codes if MAX_CLASS_VALUE < code < COLOUR_FLAG]:
        raise InputError(
            f"{find_file_with_codes(oversized_codes)}: the value {oversized_codes[0]} is over the limit "
            f"of {MAX_CLASS_VALUE} for a class"
        )
    if table is None:
        if codes in ([0, 1], [0, 255], [0, MAX_CLASS_VALUE]):
            return dict(zip(codes, (BACKGROUND_NAME, FOREGROUND_NAME), strict=True))
        return {
            code: f"#{bytes(decode_colour(code)).hex()}" if has_colours else f"class {code}" for code in codes
        }
    names = dict(zip(table.infer_codes(codes, ignored_codes, first_value), table.names, strict=True))
    if unnamed_codes := [code for code in codes if code not in names]:
        path = find_file_with_codes(unnamed_codes[:1])
        raise InputError(f"{path}: {table.describe_unnamed_codes(unnamed_codes)}")
    return {
        code: name
        for code, name in names.items()
        if code not in ignored_codes
        and name.casefold() not in UNLABELLED_NAMES
        and (code in used_codes or not re.fullmatch(PLACEHOLDER_NAME_PATTERN, name))
    }


def build_legend(names: Mapping[int, str], display_codes: Mapping[int, int]) -> Legend:
    """Build a legend from `names` by code. `display_codes` maps a value to its colour code, if it has one."""
    if not names:
        raise InputError("dataset: nothing is labelled; label at least two classes")
    if max(names) >= COLOUR_FLAG:
        palette = tuple(map(decode_colour, names))
        return Legend(names=tuple(names.values()), values=tuple(range(len(names))), palette=palette)
    palette = tuple(decode_colour(display_codes[code]) for code in names if code in display_codes)
    is_palette_usable = len(set(palette)) == len(names) and max(map(max, palette)) >= 64
    return Legend(
        names=tuple(names.values()), values=tuple(names), palette=palette if is_palette_usable else None
    )
