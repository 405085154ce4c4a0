"""Class names, and the values and colours that represent the classes in the user's masks."""

import colorsys
from collections.abc import Sequence
from typing import Annotated, Self

import numpy as np
from pydantic import Field, model_validator

from jcas_torch.constants import MAX_CLASSES, UNLABELLED
from jcas_torch.errors import InputError
from jcas_torch.settings import Settings

MAX_CLASS_VALUE = 65535
"""The maximum class value, which is the largest value of a 16-bit PNG."""

Byte = Annotated[int, Field(ge=0, le=255)]
Colour = tuple[Byte, Byte, Byte]


class Legend(Settings):
    """Maps labels 0..L-1 to the user's class names, values and colours, with one entry per class."""

    names: tuple[str, ...] = Field(min_length=1, max_length=MAX_CLASSES)
    values: tuple[Annotated[int, Field(ge=0, le=MAX_CLASS_VALUE)], ...]
    """The pixel value of each class in a written mask."""
    palette: tuple[Colour, ...] | None = None
    """The colours or grey levels of the user's masks. None if the masks contain plain class values."""

    @model_validator(mode="after")
    def _check_lengths(self) -> Self:
        if (
            not len(self.names)
            == len(self.values)
            == len(set(self.values))
            == len(self.palette or self.names)
        ):
            raise ValueError("each class needs one name, one unique value and one colour")
        return self

    @classmethod
    def from_classes(cls, classes: int | Sequence[str]) -> Self:
        """Build a legend with values 0..L-1 from `classes`, a class count or a sequence of names."""
        class_count = classes if isinstance(classes, int) else len(classes)
        if not 1 <= class_count <= MAX_CLASSES:
            raise InputError(f"classes: there must be 1 to {MAX_CLASSES}, not {class_count}")
        names = [f"class {value}" for value in range(class_count)] if isinstance(classes, int) else classes
        return cls(names=tuple(names), values=tuple(range(class_count)))

    @property
    def colours(self) -> tuple[Colour, ...]:
        """The overlay colour of each class: `palette`, or generated ones if it is grey or has duplicates."""
        if (
            self.palette
            and len(set(self.palette)) == len(self.palette)
            and np.ptp(self.palette, 1).max() > 32
        ):
            return self.palette
        return tuple(map(_generate_distinct_colour, range(len(self.names))))

    @property
    def nodata(self) -> int:
        """The mask value for nodata pixels: the largest value of the mask's dtype that no class uses."""
        dtype_max = MAX_CLASS_VALUE if max(self.values) > 255 else 255
        return next(value for value in range(dtype_max, -1, -1) if value not in self.values)

    @property
    def value_table(self) -> np.ndarray:
        """Lookup table from label to mask value. It is uint8 if the values fit, and otherwise uint16."""
        table = np.full(UNLABELLED + 1, self.nodata, np.uint16 if max(self.values) > 255 else np.uint8)
        table[: len(self.values)] = self.values
        return table

    @property
    def label_table(self) -> np.ndarray:
        """Lookup table from mask value to label."""
        table = np.full(MAX_CLASS_VALUE + 1, UNLABELLED, np.uint8)
        table[list(self.values)] = range(len(self.values))
        return table

    @property
    def colour_table(self) -> np.ndarray:
        """N×3 uint8 lookup table from each value of the dtype of `value_table` to its colour."""
        table = np.zeros((np.iinfo(self.value_table.dtype).max + 1, 3), np.uint8)
        table[list(self.values)] = self.palette or self.colours
        return table


def _generate_distinct_colour(index: int) -> Colour:
    """Return the colour for `index`. Hues are a golden angle apart, so the first N are well separated."""
    hue = (0.58 + index * 0.381966) % 1
    red, green, blue = colorsys.hsv_to_rgb(
        hue, (0.75, 0.9, 0.5)[index // 5 % 3], (0.95, 0.65)[index // 5 % 2]
    )
    return round(255 * red), round(255 * green), round(255 * blue)
