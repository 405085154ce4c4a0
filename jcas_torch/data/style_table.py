"""Reader for styles.csv, which assigns each image a style such as its camera, site or time of day."""

from collections.abc import Collection, Iterable, Mapping
from pathlib import Path

from jcas_torch.data.class_table import parse_csv_records
from jcas_torch.data.discovery import StemIndex
from jcas_torch.data.error_collector import ErrorCollector
from jcas_torch.errors import InputError
from jcas_torch.utils.filesystem import format_list, read_lines

STYLES_FILENAME = "styles.csv"
MAX_STYLES = 16
COLUMN_ALIASES = {"image": ("image",), "style": ("style",)}


def read_styles(path: Path, stems: Iterable[str]) -> dict[str, str]:
    """Return the style of each of `stems` that `path` lists. Rows for other images are ignored."""
    records = parse_csv_records(
        path, read_lines(path), COLUMN_ALIASES, [{"image", "style"}], lambda rows: set(map(len, rows)) == {2}
    )
    if records is None:
        raise InputError(f"{path}: needs two columns, or a header that names the columns image and style")
    stem_index, styles, errors = StemIndex(stems), dict[str, str](), ErrorCollector()
    for record in records:
        with errors.collect_error():
            stem, style = stem_index.resolve_stem(record["image"], path), record["style"]
            if stem and style and styles.setdefault(stem, style) != style:
                raise InputError(f"{path}: {stem} is both {styles[stem]!r} and {style!r}")
    styles_by_casefold = dict[str, str]()
    for style in dict.fromkeys(styles.values()):
        if (existing_style := styles_by_casefold.setdefault(style.casefold(), style)) != style:
            errors.append(f"{path}: has both {existing_style!r} and {style!r}; spell each style in one way")
    errors.raise_errors()
    return styles


def read_training_styles(
    path: Path, stems: Iterable[str], training_stems: Collection[str], default_styles: Mapping[str, str]
) -> dict[str, str]:
    """Call `read_styles`, and check that all `training_stems` have a style, with `MAX_STYLES` at most."""
    styles_by_stem = {**default_styles, **read_styles(path, stems)}
    if missing_stems := [stem for stem in training_stems if stem not in styles_by_stem]:
        raise InputError(
            f"{path}: every training image needs a style, and {format_list(missing_stems)} have none"
        )
    if (style_count := len({styles_by_stem[stem] for stem in training_stems})) > MAX_STYLES:
        raise InputError(f"{path}: has {style_count} styles, and the limit is {MAX_STYLES}")
    return styles_by_stem
