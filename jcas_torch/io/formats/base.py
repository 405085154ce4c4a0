"""The interface of a file format: a reader of one open file, and a writer of masks."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from functools import cached_property
from pathlib import Path

import numpy as np

from jcas_torch.errors import InputError
from jcas_torch.geometry import Window
from jcas_torch.io.lazy_array import LazyArray
from jcas_torch.io.legend import Legend
from jcas_torch.io.raster import NO_HEADER, ImageHeader, Raster, StoredGeometry, check_size
from jcas_torch.utils.filesystem import format_count, format_list, make_member_path, split_member_path


class ImageFile(ABC):
    """An open file of one format. `registry.open_file` constructs it, wraps its errors and closes it."""

    supports_windows = False
    """Whether `read_raster` can read a window without decoding the whole file."""

    def __init__(self, path: Path) -> None:
        """`path` is a file or, for a format that implements `list_members`, a member path."""
        self.path = path

    @classmethod
    def list_members(cls, path: Path) -> list[str]:
        """Return the member name of each image in the file at `path`. A file's only image is named ""."""
        return [""]

    def list_label_members(self) -> list[str]:
        """Return the member names of the masks that the file stores with this image."""
        return []

    def close(self) -> None:  # noqa: B027
        """Release the file handle, if there is one."""

    @cached_property
    def header(self) -> ImageHeader:
        """The header, validated against the size limits."""
        return NO_HEADER

    @abstractmethod
    def read_raster(self, window: Window | None = None) -> Raster:
        """Decode the whole image, or a 2D `window` of it. A stack's slices are concatenated vertically."""

    def read_stored_geometry(self) -> StoredGeometry:
        return StoredGeometry(self.header.size, None)

    def count_pages(self) -> int:
        """Return the number of arrays that the file stores in sequence, each of which may be a mask."""
        return 1

    def read_page(self, page_index: int) -> np.ndarray:
        """Return the stored values of one page. A format with several pages implements this."""
        raise NotImplementedError

    def restore_axis_order(self, slices: np.ndarray) -> np.ndarray:
        """Rearrange N×H×W `slices` to the axes of this file's mask. A format with stacks implements this."""
        raise NotImplementedError

    @classmethod
    def write_mask(
        cls, path: Path, values: LazyArray, legend: Legend | None, image_path: Path, header: ImageHeader
    ) -> None:
        """Implement `MaskWriter.write_mask` for the image at `image_path`, whose header is `header`."""
        raise NotImplementedError

    @classmethod
    def write_probabilities(
        cls, path: Path, maps: np.ndarray, names: Sequence[str], image_path: Path
    ) -> None:
        """Write float32 `maps`, one for each class in `names`, as the channels of a file like `image_path`.

        A map is H×W for a GeoTIFF, and N×H×W for a stack.
        """
        raise NotImplementedError


def select_member(path: Path, members: Collection[str]) -> str:
    """Return the one of a container's `members` that `path` names, or raise `InputError` that lists them."""
    container_path, member = split_member_path(path)
    if member in members or (not member and len(members) == 1):
        return member or next(iter(members))
    member_paths = [make_member_path(container_path, name) for name in members]
    existing_paths = [path for path in member_paths if path.exists()]
    advice = (
        f"rename {format_list(existing_paths)}"
        if existing_paths
        else "use one of these names in place of the file's"
    )
    raise InputError(
        f"{path}: {container_path.name} contains {format_count(len(members), 'image')} (series or wells), "
        f"which are named {format_list(path.name for path in member_paths)}; {advice}"
    )


def convert_mask_array(path: Path, array: np.ndarray, window: Window | None) -> Raster:
    """Validate `array`, which has no metadata, as a mask, and return a copy of its `window`."""
    if array.ndim == 3 and len(array) == 1:
        array = array[0]
    is_image = array.ndim == 2 or (array.ndim == 3 and array.shape[2] in (1, 3))
    if not is_image or not array.size or array.dtype.kind not in "buif":
        raise InputError(
            f"{path}: a mask must be H×W class indices, but this is {array.dtype} of shape {array.shape}; "
            "if it has one channel per class, save its argmax"
        )
    check_size(path, *array.shape)
    dtype = np.uint8 if array.dtype == bool else array.dtype.newbyteorder("=")
    return Raster(np.atleast_3d(np.array(array[window.spans if window else ...], dtype, order="C")))
