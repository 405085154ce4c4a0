import struct
import zlib

import imagecodecs
import numpy as np
import pytest
import tifffile
import torch
from PIL import Image, ImageOps

from jcas_torch import InputError
from jcas_torch.io.image import find_images, read_image
from tests.data.builders import CLASS_COLOURS, IMAGE_SIZE, IMAGES, MASKS, make_palette_image, save_image

PHOTO = IMAGES[0]
UINT16_PIXELS = np.random.default_rng(0).integers(0, 65536, (*IMAGE_SIZE, 5), np.uint16)


def assert_image_matches(path, expected, tolerance=1e-6):
    image = read_image(path)
    assert image.dtype == torch.float32
    assert image.is_contiguous()
    np.testing.assert_allclose(image.permute(1, 2, 0), np.atleast_3d(expected), atol=tolerance)


@pytest.mark.parametrize(
    ("name", "mode"),
    [("a.png", mode) for mode in ("RGB", "RGBA", "L", "LA", "1")]
    + [("a.tif", mode) for mode in ("RGB", "RGBA", "L", "LA", "1", "CMYK")]
    + [("a.bmp", "RGB"), ("a.webp", "RGB"), ("a.ppm", "RGB")],
)
def test_pillow_modes_decode_to_grey_or_rgb(tmp_path, name, mode):
    pil_image = Image.fromarray(PHOTO).convert(mode)
    expected = np.array(pil_image.convert("L" if mode in ("L", "LA", "1") else "RGB")) / 255
    assert_image_matches(save_image(pil_image, tmp_path / name, lossless=True), expected)


@pytest.mark.parametrize("name", ["a.png", "a.tif", "a.gif", "a.bmp"])
def test_palette_image_decodes_to_rgb(tmp_path, name):
    assert_image_matches(
        save_image(make_palette_image(MASKS[0]), tmp_path / name), CLASS_COLOURS[MASKS[0]] / 255
    )


def test_cmyk_jpeg_decodes_to_rgb(tmp_path):
    uniform_image = np.full((*IMAGE_SIZE, 3), (200, 90, 30), np.uint8)
    assert_image_matches(
        save_image(Image.fromarray(uniform_image).convert("CMYK"), tmp_path / "a.jpg"),
        uniform_image / 255,
        0.01,
    )


@pytest.mark.parametrize(("channel_count", "expected_channel_count"), [(1, 1), (2, 1), (3, 3), (4, 3)])
def test_16_bit_png_preserves_bit_depth(tmp_path, channel_count, expected_channel_count):
    (tmp_path / "a.png").write_bytes(imagecodecs.png_encode(UINT16_PIXELS[..., :channel_count].copy()))
    assert_image_matches(tmp_path / "a.png", UINT16_PIXELS[..., :expected_channel_count] / 65535)


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("name", ["a.png", "a.tif"])
def test_orientation_matches_pillow(tmp_path, name, orientation):
    pil_image = Image.fromarray(PHOTO)
    pil_image.getexif()[0x0112] = orientation
    path = save_image(PHOTO, tmp_path / name, exif=pil_image.getexif())
    assert_image_matches(path, np.array(ImageOps.exif_transpose(pil_image)) / 255)


PAGES = UINT16_PIXELS.transpose(2, 0, 1)
TIFF_CASES = {
    "imagej": (PAGES, {"imagej": True, "metadata": {"axes": "CYX"}}, UINT16_PIXELS / 65535),
    "ome": (PAGES, {"ome": True, "metadata": {"axes": "CYX"}}, UINT16_PIXELS / 65535),
    "planar": (PAGES, {"photometric": "minisblack", "planarconfig": "separate"}, UINT16_PIXELS / 65535),
    "interleaved": (
        UINT16_PIXELS,
        {"photometric": "minisblack", "planarconfig": "contig"},
        UINT16_PIXELS / 65535,
    ),
    "unnamed axes": (UINT16_PIXELS, {}, UINT16_PIXELS / 65535),
    "infrared tagged as alpha": (
        UINT16_PIXELS[..., :4],
        {"photometric": "rgb"},
        UINT16_PIXELS[..., :4] / 65535,
    ),
    "lzw, big-endian": (PAGES[0], {"compression": "lzw", "byteorder": ">"}, PAGES[0] / 65535),
    "white is zero": (PAGES[0], {"photometric": "miniswhite"}, 1 - PAGES[0] / 65535),
    "signed": ((PAGES[0] - 32768.0).astype(np.int16), {}, PAGES[0] / 65535),
    "float": (PAGES[0] - 9.0, {}, PAGES[0] - 9.0),
}


@pytest.mark.parametrize(("pixels", "options", "expected"), TIFF_CASES.values(), ids=TIFF_CASES)
def test_tiff_variants_decode_to_expected_values(tmp_path, pixels, options, expected):
    tifffile.imwrite(tmp_path / "a.tif", pixels, **options)
    assert_image_matches(tmp_path / "a.tif", expected)


@pytest.mark.parametrize(
    ("pixels", "options", "error_pattern"),
    [
        (PAGES, {"imagej": True, "metadata": {"axes": "ZYX"}}, "stack of 5 slices"),
        (PAGES, {"ome": True, "metadata": {"axes": "TYX"}}, "stack of 5 time points"),
        (PAGES, {"metadata": None}, "stack of 5 pages"),
        (np.full(IMAGE_SIZE, np.inf), {}, "infinite"),
    ],
)
def test_tiff_stacks_and_infinite_values_are_rejected(tmp_path, pixels, options, error_pattern):
    tifffile.imwrite(tmp_path / "a.tif", pixels, **options)
    with pytest.raises(InputError, match=f"a.tif.*{error_pattern}"):
        read_image(tmp_path / "a.tif")


@pytest.mark.parametrize("name", ["a.gif", "a.webp", "a.png"])
def test_animation_is_rejected(tmp_path, name):
    save_image(PHOTO, tmp_path / name, save_all=True, append_images=[Image.fromarray(IMAGES[1])])
    with pytest.raises(InputError, match="video"):
        read_image(tmp_path / name)


@pytest.mark.parametrize("name", ["a.png", "a.jpg", "a.tif", "a.bmp", "a.webp"])
@pytest.mark.parametrize("retained_fraction", [0, 0.6])
def test_truncated_file_error_includes_filename(tmp_path, name, retained_fraction):
    content = save_image(PHOTO, tmp_path / name).read_bytes()
    (tmp_path / name).write_bytes(content[: int(retained_fraction * len(content))])
    with pytest.raises(InputError, match=name):
        read_image(tmp_path / name)


@pytest.mark.parametrize("size", [12_500, 100_000])
def test_pixel_limit_is_enforced_from_header(tmp_path, size):
    content = bytearray(save_image(PHOTO, tmp_path / "a.png").read_bytes())
    content[16:24] = struct.pack(">II", size, size)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    (tmp_path / "a.png").write_bytes(content)
    with pytest.raises(InputError, match="150 megapixels"):
        read_image(tmp_path / "a.png")


def test_sample_limit_is_enforced_from_header(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", shape=(7, 10_000, 10_000), dtype="uint8", metadata={"axes": "CYX"})
    with pytest.raises(InputError, match="7 channels"):
        read_image(tmp_path / "a.tif")


@pytest.mark.filterwarnings("error")
def test_100_megapixel_image_is_read_without_warning(tmp_path):
    path = save_image(Image.new("L", (10_000, 10_000)), tmp_path / "a.jpg")
    assert read_image(path).shape == (1, 10_000, 10_000)


def test_find_images_skips_hidden_files_and_symlink_loops(tmp_path):
    expected = ["a [1].JPG", "b/c.tif", "d.png"]
    for name in [*expected, "._a.png", ".cache/e.png", "__MACOSX/f.png", "Thumbs.db", "notes.txt"]:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "b" / "loop").symlink_to(tmp_path)
    assert find_images(tmp_path) == [tmp_path / name for name in expected]


def test_ycbcr_tiff_is_converted_or_rejected(tmp_path):
    pil_image = Image.new("RGB", (16, 16), (200, 40, 90)).convert("YCbCr")
    pil_image.save(tmp_path / "a.tif", compression="jpeg")
    assert (255 * read_image(tmp_path / "a.tif")[:, 8, 8]).tolist() == pytest.approx([200, 40, 90], abs=3)
    pil_image.save(tmp_path / "a.tif")
    with pytest.raises(InputError, match="YCbCr"):
        read_image(tmp_path / "a.tif")
