"""Console tables. User-supplied names are never interpreted as rich markup."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

CONSOLE_WIDTH_COLUMNS = 400
"""Wide enough that tables never wrap, so that a piped log contains whole rows."""


def print_table(header: Sequence[str], *sections: Iterable[Sequence[object]]) -> None:
    """Print the rows of `sections` under `header`. Column 0 holds the row names; floats have one decimal."""
    columns = (Column(Text(title), justify="right" if i else "left") for i, title in enumerate(header))
    table = Table(*columns, box=box.SIMPLE_HEAD)
    for rows in sections:
        for row in rows:
            table.add_row(*(Text(f"{cell:.1f}" if isinstance(cell, float) else str(cell)) for cell in row))
        table.add_section()
    Console(width=CONSOLE_WIDTH_COLUMNS).print(table)


def print_scores(split: str, stages: Mapping[str, Mapping[str, Any]], classes: Sequence[str]) -> None:
    """Print the IoU of each class and stage. `stages` is the entry for `split` in metrics.json."""
    unscored_names = next(iter(stages.values())).get("not_scored", [])
    placeholders = {name: "not scored" if name in unscored_names else "-" for name in classes}
    class_rows = [
        [name, *(stage_scores["iou"].get(name, placeholders[name]) for stage_scores in stages.values())]
        for name in classes
    ]
    mean_rows = [
        [title, *(stage_scores[key] for stage_scores in stages.values())]
        for title, key in (("mean IoU", "miou"), ("accuracy", "accuracy"))
    ]
    print_table([f"{split} IoU", *stages], class_rows, mean_rows)
    if unscored_names:
        print(
            "The model has learnt the classes that are not scored. To score one, label it in another image."
        )
