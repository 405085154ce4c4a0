"""Reader of PNG, JPEG and other common formats (Pillow) and of HEIC (pillow-heif), and PNG mask writer."""

import warnings
from pathlib import Path

import numpy as np
from PIL import Image
from PIL.ImageFile import ImageFile as PillowImage

from jcas_torch.errors import InputError
from jcas_torch.geometry import Window
from jcas_torch.io.formats.base import ImageFile
from jcas_torch.io.lazy_array import LazyArray, read_whole_array
from jcas_torch.io.legend import Legend
from jcas_torch.io.raster import (
    BILEVEL_PALETTE,
    ORIENTATION_TAG,
    ImageHeader,
    Raster,
    StoredGeometry,
    apply_orientation,
    check_size,
    is_colour_ramp,
    make_size_limit_error,
)
from jcas_torch.io.unsupported import describe_unsupported_image

PILLOW_PLUGINS = ("JPEG", "PNG", "BMP", "WEBP", "GIF", "PPM")
"""Pillow is restricted to these plugins, because some of the others run external programs."""

HEIC_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1")


class PillowFile(ImageFile):
    """An image that is always decoded whole, so its header is not read in advance."""

    def read_raster(self, window: Window | None = None) -> Raster:
        with self.path.open("rb") as file:
            leading_bytes = file.read(16)
        if leading_bytes[4:8] == b"ftyp" and leading_bytes[8:12] in HEIC_BRANDS:
            return _decode_heic(self.path)
        with _open_image(self.path) as pil_image:
            # A phone's JPEG (MPO) may contain a preview or a depth map as a second frame.
            if getattr(pil_image, "is_animated", False) and pil_image.format != "MPO":
                raise InputError(f"{self.path}: an animation or video; save its frames as image files")
            check_size(self.path, pil_image.height, pil_image.width)
            is_lossy = leading_bytes[8:] == b"WEBPVP8 " or pil_image.format in ("JPEG", "MPO")
            return _convert_to_raster(self.path, pil_image, is_lossy)

    def read_stored_geometry(self) -> StoredGeometry:
        """HEIC raises `InputError`, because its decoder never exposes the stored orientation."""
        with _open_image(self.path) as pil_image:
            # Use the base method: the PNG override decodes the pixels to find trailing EXIF data.
            orientation = Image.Image.getexif(pil_image).get(ORIENTATION_TAG)
            return StoredGeometry((pil_image.height, pil_image.width), orientation)

    @classmethod
    def write_mask(
        cls, path: Path, values: LazyArray, legend: Legend | None, image_path: Path, header: ImageHeader
    ) -> None:
        """Write a palette PNG. A palette has 256 entries, so values above 255 give a 16-bit greyscale PNG."""
        pil_image = Image.fromarray(read_whole_array(values))
        if legend and values.dtype == np.uint8:
            pil_image.putpalette(legend.colour_table.tobytes())
        with path.open("wb") as file:
            pil_image.save(file, "png", compress_level=1)


def _open_image(path: Path) -> PillowImage:
    try:
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            return Image.open(path, formats=PILLOW_PLUGINS)
    except Image.DecompressionBombError:
        raise make_size_limit_error(path) from None
    except Image.UnidentifiedImageError:
        if description := describe_unsupported_image(path):
            raise InputError(f"{path}: is {description}") from None
        raise InputError(
            f"{path}: not a PNG, JPEG, TIFF, HEIC, BMP, WebP, GIF or PNM image, or damaged"
        ) from None


def _decode_heic(path: Path) -> Raster:
    """Decode the primary image. The library applies the orientation and widens 10 or 12 bits to 16."""
    from pillow_heif import open_heif

    file = open_heif(path, convert_hdr_to_8bit=False)
    check_size(path, file.size[1], file.size[0])
    return _split_alpha(np.atleast_3d(np.array(file)), is_lossy=True)


def _convert_to_raster(path: Path, pil_image: PillowImage, is_lossy: bool) -> Raster:
    palette = None
    if (
        pil_image.format == "PNG"
        and pil_image.mode in ("RGB", "RGBA")
        and ";16" in str(pil_image.tile[0].args)
    ):
        from imagecodecs import png_decode  # Pillow would keep only the high byte.

        pixels = png_decode(path.read_bytes())
    elif pil_image.mode == "1":
        pixels, palette = np.asarray(pil_image).astype(np.uint8), BILEVEL_PALETTE
    elif pil_image.mode == "P":
        pixels, palette = np.asarray(pil_image), np.array(pil_image.getpalette(), np.uint8).reshape(-1, 3)
    elif pil_image.mode == "I":  # Pillow loads a 16-bit PGM as int32.
        pixels = np.asarray(pil_image).astype(np.uint16)
    else:
        pixels = np.asarray(pil_image.convert("RGB") if pil_image.mode == "CMYK" else pil_image)
    pixels = apply_orientation(np.atleast_3d(pixels), pil_image.getexif().get(ORIENTATION_TAG))
    if palette is not None:
        return Raster(pixels, palette, raw_pixels=pixels if is_colour_ramp(palette) else None)
    return _split_alpha(pixels, is_lossy)


def _split_alpha(pixels: np.ndarray, is_lossy: bool) -> Raster:
    if pixels.shape[2] in (2, 4):
        return Raster(pixels[..., :-1], alpha=pixels[..., -1], is_lossy=is_lossy)
    return Raster(pixels, is_lossy=is_lossy)
