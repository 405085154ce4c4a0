"""Reader of masks in NumPy's `.npy` format."""

from pathlib import Path

import numpy as np

from jcas_torch.errors import InputError
from jcas_torch.geometry import Window
from jcas_torch.io.formats.base import ImageFile, convert_mask_array
from jcas_torch.io.raster import Raster


class NumpyFile(ImageFile):
    """A memory-mapped array. Opening it reads only the header, and never unpickles."""

    supports_windows = True

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        try:
            self.array = np.lib.format.open_memmap(path, "r")
        except ValueError as error:
            advice = "; from Cellpose, save the masks as PNG or TIFF" if path.stem.endswith("_seg") else ""
            raise InputError(f"{path}: not a plain NumPy array, or damaged ({error}){advice}") from error

    def read_raster(self, window: Window | None = None) -> Raster:
        return convert_mask_array(self.path, self.array, window)

    def count_pages(self) -> int:
        return len(self.array) if self.array.ndim == 3 and self.array.shape[2] > 4 else 1

    def read_page(self, page_index: int) -> np.ndarray:
        return self.array[page_index]
