"""The line formats of a text file that lists classes, as users and annotation tools write them."""

import re
from collections.abc import Sequence

RGB_PATTERN = r"(?P<r>\d+)\s+(?P<g>\d+)\s+(?P<b>\d+)"

COLOUR_LINE_PATTERNS = {
    "ITK-SNAP": rf'(?P<value>\d+)\s+{RGB_PATTERN}\s+[\d.]+\s+[01]\s+[01]\s+"(?P<name>.*)"',
    "3D Slicer and FreeSurfer": rf"(?P<value>\d+)\s+(?P<name>\S.*?)\s+{RGB_PATTERN}\s+\d+",
    "CamVid": rf"{RGB_PATTERN}\s+(?P<name>\D.*)",
}

VALUE_LINE_PATTERN = r"(?P<value>\d+)(?P<separator>\s*[:,;=\t]\s*| +)(?P<name>\S.*)"

HEADER_PATTERN = r"(?i)(class|classes|(class[ _]?)?names?):?"
"""The column header of a plain list that was copied from a spreadsheet."""

TOTAL_PATTERN = r"(?i)(grand )?totals?:?|sum:?"
"""The name of a spreadsheet's summary row."""

ITK_SNAP_BACKGROUND_NAME = "Clear Label"


def parse_class_lines(lines: Sequence[str]) -> list[dict[str, str]]:
    """Return a record for each class in `lines`, with a `name` and possibly `value`, `r`, `g` and `b`."""
    # A tool's table may have comments without a space after the "#". In a plain list, "#1" is a name.
    table_lines = [line for line in lines if not line.startswith("#")]
    for pattern in COLOUR_LINE_PATTERNS.values():
        if records := _match_all_lines(pattern, table_lines):
            if len({(record["r"], record["g"], record["b"]) for record in records}) < len(records):
                # The colours are only for display, so the tools allow duplicates.
                records = [{key: record[key] for key in record.keys() - set("rgb")} for record in records]
            return [
                record | {"name": "background"} if record["name"] == ITK_SNAP_BACKGROUND_NAME else record
                for record in records
            ]
    lines = [
        line
        for index, line in enumerate(lines)
        if not (index == 0 and re.fullmatch(HEADER_PATTERN, line))
        and not (index == len(lines) - 1 and re.fullmatch(TOTAL_PATTERN, line))
    ]
    records = _match_all_lines(VALUE_LINE_PATTERN, lines)
    # "10 cents" is a valid name, so a space separates a value from a name only if the first value is 0.
    if records and (records[0]["separator"].strip(" ") or not int(records[0]["value"])):
        return [{"name": record["name"], "value": record["value"]} for record in records]
    return [{"name": line} for line in lines]


def _match_all_lines(pattern: str, lines: Sequence[str]) -> list[dict[str, str]]:
    """Return the named groups of each of `lines`, or an empty list unless all match `pattern`."""
    records = [line_match.groupdict() for line in lines if (line_match := re.fullmatch(pattern, line))]
    return records if len(records) == len(lines) else []
