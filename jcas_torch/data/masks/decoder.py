"""Inference of the mapping from mask values to classes, jointly for all masks of a dataset."""

from collections import Counter
from collections.abc import Collection, Mapping
from functools import partial
from itertools import pairwise

from jcas_torch.constants import UNLABELLED
from jcas_torch.data.class_table import (
    NO_CLASS_CODE,
    ClassTable,
    assign_class_names,
    assign_labels,
    build_legend,
)
from jcas_torch.data.masks import quantization
from jcas_torch.data.masks.options import MaskOptions
from jcas_torch.data.masks.reader import (
    COLOUR_FLAG,
    NODATA_CODE,
    TRANSPARENT_CODE,
    LabelMapping,
    MaskSource,
    encode_colours,
    format_code,
)
from jcas_torch.data.masks.statistics import (
    MaskFileStatistics,
    find_instance_mask,
    find_mask_with_codes,
    sum_code_counts,
)
from jcas_torch.errors import InputError
from jcas_torch.io.legend import MAX_CLASS_VALUE
from jcas_torch.utils.filesystem import format_list

VOC_BORDER_CODE = int(encode_colours((224, 224, 192)))
"""The colour of 255 in Pascal VOC's palette."""


class MaskDecoder:
    """Infers the `label_mapping` and `legend` from `mask_stats`. `notes` lists decisions to be verified."""

    def __init__(
        self,
        mask_stats: Mapping[MaskSource, MaskFileStatistics],
        table: ClassTable | None,
        options: MaskOptions,
        scribbles: bool,
    ) -> None:
        self.table, self.options, self.scribbles = table, options, scribbles
        self.by_index = (
            options.palette == "index" if options.palette else _are_indices_consistent(mask_stats, table)
        )
        self.mask_stats = {
            source: stats if self.by_index else stats.convert_indices_to_colours()
            for source, stats in mask_stats.items()
        }
        if options.background:
            self.mask_stats = {
                source: stats.convert_nodata_to_background() for source, stats in self.mask_stats.items()
            }
        self.find_mask_with_codes = partial(find_mask_with_codes, self.mask_stats)
        self.notes: list[str] = []

        resolved_codes = self._resolve_codes()
        ignored_codes = options.ignored_codes | (
            {0} if scribbles and not self._is_black_annotated() else set()
        )
        name_classes = partial(self._name_classes, ignored_codes & set(resolved_codes.values()))
        class_codes = {code: max(target_code, NO_CLASS_CODE) for code, target_code in resolved_codes.items()}
        names, labels = assign_labels(class_codes, ignored_codes, options.merge, name_classes)
        nodata_label = labels.get(0, UNLABELLED) if options.background else UNLABELLED
        self.label_mapping = LabelMapping(
            {TRANSPARENT_CODE: UNLABELLED, NODATA_CODE: nodata_label} | labels, self.by_index
        )
        self.legend = build_legend(
            names, {} if options.merge else _get_display_colours(names, self.mask_stats, table)
        )
        if max(names) >= COLOUR_FLAG and table and not table.colours:
            entries = ", ".join(f"{name} is {format_code(code)}" for code, name in names.items())
            self.notes.append(f"{table.path.name} names the colours in ascending order: {entries}.")

    def _resolve_codes(self) -> dict[int, int]:
        """Map each stored code to the code that was annotated, or to a negative value if there is none."""
        pixel_counts, interior_counts = sum_code_counts(self.mask_stats.values())
        transparent_count = pixel_counts.pop(TRANSPARENT_CODE, 0)
        is_lossy = any(stats.is_lossy for stats in self.mask_stats.values())
        if not is_lossy and not self.options.snap:
            self._reject_instance_masks(len(pixel_counts))
        if pixel_counts and self._is_blurred(pixel_counts, interior_counts, is_lossy):
            resolved_codes = quantization.snap_codes(
                list(pixel_counts), self._recover_class_codes(pixel_counts, interior_counts, is_lossy)
            )
        else:
            self._reject_mixed_encodings({code for code in pixel_counts if code >= COLOUR_FLAG})
            resolved_codes = {code: code for code in pixel_counts}
        if not transparent_count:
            return resolved_codes
        # Transparent pixels are background, unless black is one of several annotated colours.
        if set(resolved_codes.values()) == {0}:
            return dict.fromkeys(resolved_codes, 255) | {TRANSPARENT_CODE: 0}
        return resolved_codes | {TRANSPARENT_CODE: NO_CLASS_CODE if self._is_black_annotated() else 0}

    def _name_classes(self, ignored_codes: set[int], used_codes: set[int]) -> dict[int, str]:
        """Return the class names of `used_codes`, without a void code. `ignored_codes` occur in the masks."""
        used_codes = used_codes - self._find_void_codes(used_codes)
        # GIS programs rasterise shapes over nodata, even when the remaining pixels are meant as background.
        nodata_sources = [source for source, stats in self.mask_stats.items() if stats.nodata_count]
        if nodata_sources and len(used_codes) == 1 and self.options.background is None:
            raise InputError(
                f"{nodata_sources[0]}: its nodata is unlabelled, which leaves only one class; "
                "set dataset.background=true to make nodata the background"
            )
        first_value = int(
            self.scribbles or any(stats.nodata_value == 0 for stats in self.mask_stats.values())
        )
        return assign_class_names(
            used_codes, ignored_codes, self.table, first_value, self.find_mask_with_codes
        )

    def _is_black_annotated(self) -> bool:
        return any(stats.pixel_counts.keys() > {0, TRANSPARENT_CODE} for stats in self.mask_stats.values())

    def _reject_instance_masks(self, value_count: int) -> None:
        if self.options.merge is not None or self.scribbles or self._has_enough_class_names(value_count):
            return
        if source := find_instance_mask(self.mask_stats, self.by_index):
            raise InputError(
                f"{source}: its {len(self.mask_stats[source].pixel_counts) - 1} values are one connected "
                "region each, so they appear to be instance ids; set dataset.merge=true to make them one "
                "class, or dataset.merge=false if each is a class"
            )

    def _has_enough_class_names(self, value_count: int) -> bool:
        """Return whether the class table names `value_count` values, except for a background or void."""
        return self.table is not None and len(self.table.names) >= value_count - 1

    def _reject_mixed_encodings(self, colour_codes: set[int]) -> None:
        for source, stats in self.mask_stats.items():
            if (
                colour_codes
                and stats.is_single_channel
                and (class_indices := stats.pixel_counts.keys() & range(1, 16))
            ):
                raise InputError(
                    f"{source}: contains class indices such as {min(class_indices)}, but "
                    f"{self.find_mask_with_codes(colour_codes)} contains colours; save all masks in one "
                    "encoding"
                )

    def _is_blurred(self, pixel_counts: Counter[int], interior_counts: Counter[int], is_lossy: bool) -> bool:
        if self.options.snap is not None:
            return self.options.snap
        # A class table lists the exact values, so an unlisted value is reported and not snapped.
        is_listed = (self.table and self.table.colours) or self._has_enough_class_names(len(pixel_counts))
        is_exact = (
            is_listed
            or self.options.merge is not None
            or any(255 < code < COLOUR_FLAG for code in pixel_counts)
        )
        return is_lossy or (not is_exact and quantization.detect_blur(pixel_counts, interior_counts))

    def _recover_class_codes(
        self, pixel_counts: Counter[int], interior_counts: Counter[int], is_lossy: bool
    ) -> list[int]:
        class_codes = quantization.find_class_codes(pixel_counts, interior_counts, is_lossy)
        if self.table and self.table.colours:
            listed_codes = sorted({*self.table.colour_codes.values(), *self.options.ignored_codes})
            unlisted_codes = quantization.find_outlier_codes(class_codes, listed_codes)
            class_codes = listed_codes + [
                code for code in unlisted_codes if code == 0 or not self.options.snap
            ]
        if (
            is_lossy
            and not (self.table or self.options.snap)
            and max(class_codes or pixel_counts) >= COLOUR_FLAG
        ):
            raise InputError(
                f"{self.find_mask_with_codes([max(pixel_counts)])}: JPEG has blurred its colours, such as "
                f"{format_code(max(pixel_counts))}, which can hide a rare class; list the classes in a "
                "classes.csv of name,r,g,b, or set dataset.snap=true to use the dominant colours"
            )
        if not class_codes:
            raise InputError(
                f"{self.find_mask_with_codes([max(pixel_counts)])}: its values, up to "
                f"{format_code(max(pixel_counts))}, seem blurred, as by JPEG, and cannot be separated; save "
                "the masks as PNG, list their colours in a classes.csv of name,r,g,b, or set "
                "dataset.snap=false to use each value unchanged"
            )
        if len(pixel_counts) > len(class_codes):
            self.notes.append(
                f"Blurred mask values snap to the nearest of {format_list(map(format_code, class_codes))}."
            )
        return class_codes

    def _find_void_codes(self, used_codes: set[int]) -> set[int]:
        """Return the conventional void code as a set, if `used_codes` uses it for unlabelled pixels."""
        max_code, table = max(used_codes, default=0), self.table
        void_code = VOC_BORDER_CODE if max_code >= COLOUR_FLAG else MAX_CLASS_VALUE if max_code > 255 else 255
        is_listed = table and void_code in (
            table.colour_codes.values() if void_code == VOC_BORDER_CODE else table.values
        )
        if void_code not in used_codes or is_listed or self.options.unlabelled == ():
            return set()
        return (
            {void_code}
            if void_code == VOC_BORDER_CODE or self._is_void_value(void_code, used_codes)
            else set()
        )

    def _is_void_value(self, void_code: int, used_codes: set[int]) -> bool:
        """Return whether `void_code`, the dtype's maximum, marks unlabelled pixels among class indices.

        Return False if it is the last of a series of grey levels, and raise `InputError` if it is ambiguous.
        """
        if not (other_codes := sorted(used_codes - {0, void_code})):
            return False
        # Class indices are small or closely spaced, and grey levels are large and widely spaced. Measure the
        # maximum of the other codes and their minimum spacing, both as fractions of `void_code`.
        relative_max = other_codes[-1] / void_code
        relative_min_step = min(high - low for low, high in pairwise([0, *other_codes])) / void_code
        # A mixture of 0/1 and 0/255 binary masks has the same values as two classes with a void label.
        counts_with_void = [
            stats.pixel_counts for stats in self.mask_stats.values() if void_code in stats.pixel_counts
        ]
        is_mixed_binary = used_codes == {0, 1, void_code} and all(
            0 in pixel_counts and 1 not in pixel_counts for pixel_counts in counts_with_void
        )
        if not is_mixed_binary:
            if (
                relative_max < 3 / 16
                or relative_min_step < 1 / 64
                or (relative_max < 1 / 2 and relative_min_step < 1 / 16)
            ):
                return True
            if (relative_max >= 1 / 4 and relative_min_step >= 1 / 16) or self.options.unlabelled:
                return False
            if self.table and len(used_codes) - len(self.table.names) in (0, 1):
                return len(used_codes) > len(self.table.names)
        raise InputError(
            f"{self.find_mask_with_codes([void_code])}: beside "
            f"{format_list(sorted(used_codes - {void_code}))}, {void_code} may be a class or unlabelled; set "
            f"dataset.unlabelled=[{void_code}], or dataset.unlabelled=[] to make it a class"
            + (", or dataset.merge=true if it means the same as 1" if is_mixed_binary else "")
        )


def _are_indices_consistent(masks: Mapping[MaskSource, MaskFileStatistics], table: ClassTable | None) -> bool:
    """Return whether each palette index has the same meaning in all `masks`.

    Image editors and optimisers can renumber palettes.
    """
    palettes = [_get_used_palette_entries(stats) for stats in masks.values() if stats.palette]
    entries = {entry for palette in palettes for entry in palette.items()}
    indices, colours = {index for index, _ in entries}, {colour for _, colour in entries}
    if len(indices) < len(entries):
        colour_counts = Counter(colour for palette in palettes for index, colour in palette.items() if index)
        if len(palettes) > 2 and max(colour_counts.values(), default=0) == 1:
            raise InputError(
                f"{find_mask_with_codes(masks, [max(indices)])}: each mask shows a value such as "
                f"{max(indices)} in a different colour; set dataset.palette=index or dataset.palette=colour "
                "to choose which identifies the class"
            )
        return False
    table_colours = table.colour_codes if table else {}
    if table_colours and any(
        index != 255 and table_colours.get(index) != colour for index, colour in entries
    ):
        return False
    non_palette_codes = {code for stats in masks.values() if not stats.palette for code in stats.pixel_counts}
    return (
        not (non_palette_codes - indices) & colours and max(non_palette_codes, default=0) < TRANSPARENT_CODE
    )


def are_grey_levels(values: Collection[int]) -> bool:
    """Return whether `values` are spaced widely enough to be distinguished visually, unlike class indices."""
    return all(high - low >= 16 for low, high in pairwise(sorted(values)))


def _get_display_colours(
    values: Collection[int], masks: Mapping[MaskSource, MaskFileStatistics], table: ClassTable | None
) -> dict[int, int]:
    """Return the colour code that the user's masks or `table` give each of `values`, where there is one."""
    display_colours = {value: value for value in values if value <= 255} if are_grey_levels(values) else {}
    palettes = [stats.palette for stats in masks.values() if stats.palette]
    if table and table.colours and not display_colours:
        display_colours = table.colour_codes
    elif palettes:
        display_colours = dict(enumerate(palettes[0]))
    return display_colours | {
        index: code for stats in masks.values() for index, code in _get_used_palette_entries(stats).items()
    }


def _get_used_palette_entries(stats: MaskFileStatistics) -> dict[int, int]:
    """Return the colour code of each palette index that the mask uses."""
    return {index: stats.palette[index] for index in stats.pixel_counts} if stats.palette else {}
