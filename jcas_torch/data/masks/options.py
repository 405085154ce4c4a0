"""Options that resolve ambiguous masks."""

from typing import Literal

from jcas_torch.data.masks.reader import encode_colours
from jcas_torch.io.legend import Colour
from jcas_torch.settings import Settings

AnnotationOrientation = Literal["upright", "stored"]


class MaskOptions(Settings):
    """Mask decoding options. None infers an option from the files; if that fails, the error names it."""

    unlabelled: tuple[int | Colour, ...] | None = None
    """Values or colours to treat as unlabelled. An empty list makes 255 a class."""
    merge: bool | None = None
    """Whether all non-zero values form one class, as in instance masks."""
    palette: Literal["index", "colour"] | None = None
    """Whether the index or the colour identifies the class in a palette file."""
    snap: bool | None = None
    """Whether values are blurred, so that each is assigned to the nearest class."""
    scribbles: bool | None = None
    """Whether the labels are sparse, so that 0, or a pixel that no shape covers, is unlabelled."""
    background: bool | None = None
    """Whether nodata pixels, and pixels outside all geospatial polygons, are background, not unlabelled."""
    attribute: str | None = None
    """The attribute field that contains the class of geospatial polygons."""
    drawn_on: AnnotationOrientation | None = None
    """Whether labels refer to the image after its EXIF orientation is applied, or to the stored pixels."""
    skip_empty: bool | None = None
    """Whether all-background masks are unannotated frames, and are excluded."""

    @property
    def ignored_codes(self) -> set[int]:
        """The codes of `unlabelled`."""
        return {
            entry if isinstance(entry, int) else int(encode_colours(entry)) for entry in self.unlabelled or ()
        }
