"""Tests of reading intensity units and pixel sizes from files, and of converting between them."""

import numpy as np
import pillow_heif
import pytest
import tifffile
import torch
from matplotlib import colormaps
from PIL import Image

from jcas_torch import InputError
from jcas_torch.data import folder
from jcas_torch.data.reference_metadata import ReferenceMetadata
from jcas_torch.data.validation import check_dataset
from jcas_torch.io.image import decode_raster, find_images, read_image, to_tensor_with_metadata
from jcas_torch.io.pixel_size import compute_resampled_size
from jcas_torch.io.raster import ImageHeader
from jcas_torch.io.registry import TIFF_FORMAT, MaskWriter, find_skipped_images
from tests.data.builders import IMAGE_SIZE, IMAGES, MASKS, save_image, write_dataset

GREY = np.linspace(5, 250, IMAGE_SIZE[0] * IMAGE_SIZE[1]).reshape(IMAGE_SIZE).astype(np.uint8)
GREY_12_BIT = np.rint(GREY * (4095 / 255)).astype(np.uint16)
IMAGEJ_OPTIONS = {"metadata": None, "description": "ImageJ=1.54f\n"}

ENCODINGS = {
    "8 bits": (GREY, {}),
    "8 bits widened to 16": (GREY * np.uint16(257), {}),
    "8 bits kept in 16": (GREY.astype(np.uint16), {}),
    "floats up to 1": (GREY / np.float32(255), {}),
    "floats up to 255": (GREY.astype(np.float32), {}),
    "12 bits, by OME": (GREY_12_BIT, {"ome": True, "metadata": {"SignificantBits": 12}}),
    "12 bits, by MaxSampleValue": (GREY_12_BIT, {"extratags": [(281, "H", 1, 4095)]}),
    "12 bits, unstated": (GREY_12_BIT, {}),
    "12 bits as floats": (GREY_12_BIT.astype(np.float32), {}),
    "signed": (GREY_12_BIT.astype(np.int16) - 1000, {}),
    "signed as floats": (GREY_12_BIT.astype(np.float32) - 1000, {}),
}


@pytest.fixture
def tiff_round_trip(tmp_path):
    """A function that writes a TIFF, and returns the decoded image and its metadata."""

    def write_and_read_tiff(pixels, options):
        tifffile.imwrite(tmp_path / "a.tif", pixels, **options)
        return to_tensor_with_metadata(tmp_path / "a.tif", decode_raster(tmp_path / "a.tif"))

    return write_and_read_tiff


@pytest.mark.parametrize(
    ("training_encoding", "input_encoding"),
    [
        ("8 bits", "8 bits widened to 16"),
        ("8 bits", "8 bits kept in 16"),
        ("8 bits", "floats up to 1"),
        ("8 bits", "floats up to 255"),
        ("8 bits", "12 bits, by OME"),
        ("8 bits", "12 bits, by MaxSampleValue"),
        ("12 bits, unstated", "12 bits, by OME"),
        ("12 bits, unstated", "12 bits as floats"),
        ("signed", "signed as floats"),
    ],
)
def test_two_encodings_of_one_image_convert_to_equal_values(
    tiff_round_trip, training_encoding, input_encoding
):
    for reference_encoding, other_encoding in (
        (training_encoding, input_encoding),
        (input_encoding, training_encoding),
    ):
        expected, metadata = tiff_round_trip(*ENCODINGS[reference_encoding])
        image, input_metadata = tiff_round_trip(*ENCODINGS[other_encoding])
        converted = ReferenceMetadata.from_metadata([metadata]).convert_units(image, input_metadata)
        torch.testing.assert_close(converted, expected, atol=np.ptp(expected.numpy()) / 2000, rtol=0)


@pytest.mark.parametrize(
    ("training_encoding", "input_encoding", "error_pattern"),
    [
        ("8 bits", "12 bits, unstated", r"uint16 values up to 39\d\d.*uint8 values up to 24\d"),
        ("12 bits, unstated", "8 bits", r"uint8 values up to 24\d.*uint16 values up to 39\d\d"),
        ("signed", "floats up to 1", r"float values up to 0\.9.*int16 values up to 29\d\d"),
    ],
)
def test_unknown_bit_depth_error_reports_raw_values(
    tiff_round_trip, training_encoding, input_encoding, error_pattern
):
    reference = ReferenceMetadata.from_metadata([tiff_round_trip(*ENCODINGS[training_encoding])[1]])
    image, input_metadata = tiff_round_trip(*ENCODINGS[input_encoding])
    with pytest.raises(InputError, match=error_pattern):
        reference.convert_units(image, input_metadata)


def test_hot_pixels_do_not_affect_unit_inference(tiff_round_trip):
    pixels = GREY.astype(np.uint16)
    pixels[::7, ::9] = 65535
    reference = ReferenceMetadata.from_metadata([tiff_round_trip(GREY, {})[1]])
    image, input_metadata = tiff_round_trip(pixels, {})
    assert reference.convert_units(image, input_metadata)[0, 1, 1] == pytest.approx(GREY[1, 1] / 255)


def make_lut_options(colours):
    return {"photometric": "palette", "colormap": np.uint16(colours).T * np.uint16(256), **IMAGEJ_OPTIONS}


GREY_LEVELS = np.arange(256)[:, None]
INFERNO = colormaps["inferno"](GREY_LEVELS[:, 0], bytes=True)[:, :3]
DISPLAY_LUT_CASES = {
    "green": make_lut_options(GREY_LEVELS * [0, 1, 0]),
    "magenta": make_lut_options(GREY_LEVELS * [1, 0, 1]),
    "many colours": make_lut_options(INFERNO),
    "inverted greys": make_lut_options(255 - GREY_LEVELS * [1, 1, 1]),
    "white is zero": {"photometric": "miniswhite", **IMAGEJ_OPTIONS},
}


@pytest.mark.parametrize("options", DISPLAY_LUT_CASES.values(), ids=DISPLAY_LUT_CASES)
def test_display_lut_does_not_change_intensities(tiff_round_trip, options):
    image, metadata = tiff_round_trip(GREY, options)
    expected, expected_metadata = tiff_round_trip(GREY, {})
    assert image.equal(expected)
    assert metadata == expected_metadata


def test_quantized_photo_keeps_palette_colours(tmp_path):
    pil_image = Image.fromarray(IMAGES[0]).quantize(256)
    image = read_image(save_image(pil_image, tmp_path / "a.png"))
    np.testing.assert_allclose(image.permute(1, 2, 0), np.array(pil_image.convert("RGB")) / 255, atol=1e-6)


def make_tag_options(code, text):
    return {"metadata": None, "extratags": [(code, "s", 0, text)]}


def make_imagej_options(x_resolution, y_resolution, unit):
    return {"imagej": True, "resolution": (x_resolution, y_resolution), "metadata": {"unit": unit}}


OME_SIZE = {"PhysicalSizeX": 250, "PhysicalSizeXUnit": "nm", "PhysicalSizeY": 0.5}
PIXEL_SIZE_CASES = {
    "imagej": (make_imagej_options(4, 2, "micron"), (0.5, 0.25)),
    "imagej, with a ruler": (make_imagej_options(50, 50, "cm"), (200, 200)),
    "imagej, uncalibrated": (make_imagej_options(1, 1, "pixel"), None),
    "imagej, from a photo": (make_imagej_options(72, 72, "inch"), None),
    "ome": ({"ome": True, "metadata": OME_SIZE}, (0.5, 0.25)),
    "a microscope's tags": ({"resolution": (20_000, 20_000), "resolutionunit": "centimeter"}, (0.5, 0.5)),
    "72 dpi": ({"resolution": (72, 72), "resolutionunit": "inch"}, None),
    "300 dpi, rounded to centimetres": ({"resolution": (118, 118), "resolutionunit": "centimeter"}, None),
    "no unit": ({}, None),
    "zero": ({"resolution": (0, 0), "resolutionunit": "centimeter"}, None),
    "imagej, um with a centimetre tag": (
        {
            "description": "ImageJ=1.54f\nunit=um\n",
            "metadata": None,
            "resolution": (40_000, 20_000),
            "resolutionunit": "centimeter",
        },
        (0.5, 0.25),
    ),
    "imagej, with yunit": (
        {"imagej": True, "resolution": (4, 0.002), "metadata": {"unit": "\\u00B5m", "yunit": "nm"}},
        (0.5, 0.25),
    ),
    "imagej, angstroms": (make_imagej_options(0.5, 0.5, "\\u00C5"), (2e-4, 2e-4)),
    "imagej, a plural": (make_imagej_options(4, 2, "micrometres"), (0.5, 0.25)),
    "imagej, a time": (make_imagej_options(4, 2, "ms"), None),
    "fei": (make_tag_options(34682, "[Scan]\nPixelWidth=2.5e-7\nPixelHeight=5e-7\n"), (0.5, 0.25)),
    "fei, uncalibrated": (make_tag_options(34682, "[Scan]\nPixelWidth=0\nPixelHeight=0\n"), None),
    "zeiss": (make_tag_options(34118, "AP_IMAGE_PIXEL_SIZE\nImage Pixel Size = 250 nm\n"), (0.25, 0.25)),
    "zeiss, unnamed": (make_tag_options(34118, "0\n0\n0\n1e-6\n"), (1024 / IMAGE_SIZE[1],) * 2),
    "tescan": (
        {"extratags": [(50431, "B", 41, b"\xff\x02\nPixelSizeX=250e-9\r\nPixelSizeY=0.5e-6\r\n")]},
        (0.5, 0.25),
    ),
}


@pytest.mark.parametrize(("options", "expected"), PIXEL_SIZE_CASES.values(), ids=PIXEL_SIZE_CASES)
def test_only_physical_pixel_sizes_are_read(tiff_round_trip, options, expected):
    assert tiff_round_trip(GREY, options)[1].pixel_size == (expected and pytest.approx(expected))


def test_resampled_size_enforces_ratio_and_pixel_limits():
    assert compute_resampled_size((100, 60), (2, 0.5), (1, 1)) == (200, 30)
    assert (
        compute_resampled_size((100, 60), (1.02, 1.02), (1, 1))
        == compute_resampled_size((100, 60), None, (1, 1))
        == (100, 60)
    )
    with pytest.raises(InputError, match=r"1×1 mm, against 1×1 μm.*resample=false"):
        compute_resampled_size((100, 60), (1000, 1000), (1, 1))
    with pytest.raises(InputError, match="too large once resampled"):
        compute_resampled_size((10_000, 10_000), (2, 2), (1, 1))


def test_heic_and_gtif_are_read(tmp_path):
    photo = np.dstack([GREY, GREY[::-1], GREY[:, ::-1]])
    pillow_heif.from_pillow(Image.fromarray(photo)).save(tmp_path / "a.HEIC", quality=-1, chroma=444)
    tifffile.imwrite(tmp_path / "b.gtif", photo)
    paths = find_images(tmp_path)
    assert len(paths) == 2
    for path in paths:
        np.testing.assert_allclose(read_image(path).permute(1, 2, 0), photo / 255, atol=0.02)
    paths[0].write_bytes(paths[0].read_bytes()[:200])
    with pytest.raises(InputError, match=r"a\.HEIC: cannot be read"):
        read_image(paths[0])


def test_unsupported_images_are_detected_by_suffix_or_signature(tmp_path):
    for name in "a.czi", "b.CR2", "notes.txt", "c.tif.ovr":
        (tmp_path / name).write_text("x")
    save_image(IMAGES[0], tmp_path / "d.frame", format="PNG")
    assert [path.name for path in find_skipped_images(tmp_path)] == ["a.czi", "b.CR2", "d.frame"]


def test_dataset_notes_list_skipped_images(tmp_path):
    (write_dataset(tmp_path) / "images/p9.nd2").touch()
    assert "p9.nd2" in " ".join(folder.load(tmp_path).notes)


def test_empty_masks_are_reported_and_can_be_skipped(tmp_path):
    write_dataset(tmp_path, [MASKS[0], 0 * MASKS[1], MASKS[2], 0 * MASKS[3]], test_txt="p2\np3")
    [note] = check_dataset(folder.load(tmp_path)).notes
    assert "p1, p3" in note
    assert "dataset.skip_empty=true" in note
    assert not check_dataset(folder.load(tmp_path, skip_empty=False)).notes
    splits = folder.load(tmp_path, skip_empty=True)
    assert (splits.train.stems, splits.test.stems) == (["p0"], ["p2"])


def test_tiff_writer_omits_pixel_size_that_overflows_tags(tmp_path):
    writer = MaskWriter(TIFF_FORMAT, header=ImageHeader(pixel_size=(6.5e-7, 6.5e-7)))
    writer.write_mask(tmp_path / "a.tif", GREY)
    assert decode_raster(tmp_path / "a.tif").pixel_size is None
