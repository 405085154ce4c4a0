"""What files state about their channels, values and geometry, and its conversion to a model's reference."""

import math

import nibabel
import numpy as np
import pytest
import rasterio
import tifffile
import torch
import zarr
from affine import Affine

from jcas_torch import FolderDataset, InputError
from jcas_torch.data import folder
from jcas_torch.data.reference_metadata import ReferenceMetadata
from jcas_torch.data.validation import check_dataset
from jcas_torch.geometry import Window
from jcas_torch.io.channels import match_channel_names
from jcas_torch.io.image import decode_raster, open_intensity_array, to_tensor_with_metadata
from jcas_torch.io.registry import read_header
from jcas_torch.measurement.scale import get_measurement_scale
from tests.data.builders import save_image
from tests.maps import UTM_CRS, save_geotiff
from tests.volumes import make_nifti, make_volume, save_nifti, save_ome_zarr

NAMES = ("DAPI", "CD8", "CD4", "Ki67")
CHANNELS = np.random.default_rng(0).integers(0, 256, (4, 16, 24), np.uint8)
MASK = (CHANNELS[0] > 128).astype(np.uint8)


def read_with_metadata(path):
    return to_tensor_with_metadata(path, decode_raster(path))


def save_ome_channels(path, values, names):
    path.parent.mkdir(exist_ok=True)
    metadata = {"axes": "ZCYX"[-values.ndim :], "Channel": {"Name": list(names)}}
    tifffile.imwrite(path, values, ome=True, photometric="minisblack", metadata=metadata)
    return path


def save_imagej_channels(path, values, names):
    tifffile.imwrite(path, values, imagej=True, metadata={"axes": "CYX", "Labels": list(names)})
    return path


def save_geotiff_channels(path, values, names):
    with rasterio.open(save_geotiff(values.transpose(1, 2, 0), path, photometric="minisblack"), "r+") as file:
        file.descriptions = names
    return path


def save_zarr_channels(path, values, names):
    save_ome_zarr(values, path := path.with_suffix(".zarr"), "cyx", version=2)
    zarr.open_group(path).attrs["omero"] = {"channels": [{"label": name} for name in names]}
    return path


@pytest.mark.parametrize(
    "save_channels", [save_ome_channels, save_imagej_channels, save_geotiff_channels, save_zarr_channels]
)
def test_channels_are_selected_by_name(tmp_path, save_channels):
    expected, metadata = read_with_metadata(save_ome_channels(tmp_path / "a.tif", CHANNELS[:2], NAMES[:2]))
    reference = ReferenceMetadata.from_metadata([metadata])
    path = save_channels(tmp_path / "b.tif", CHANNELS[::-1], NAMES[::-1])
    assert reference.convert_units(*read_with_metadata(path)).equal(expected)
    np.testing.assert_array_equal(
        open_intensity_array(path, reference.channel_names), np.dstack(CHANNELS[:2])
    )
    with pytest.raises(InputError, match=r"'DAPI', 'CD4', but.*'DAPI', 'CD8'.*match_channels=false"):
        reference.convert_units(
            *read_with_metadata(save_channels(tmp_path / "c.tif", CHANNELS[:2], NAMES[::2]))
        )
    for names in ("Channel 2", "Channel 1"), ("c:1/2 - a.czi", "c:2/2 - a.czi"):
        path = save_channels(tmp_path / "d.tif", CHANNELS[:2], names)
        assert reference.convert_units(*read_with_metadata(path)).equal(expected)


@pytest.mark.parametrize(
    ("names", "expected_names", "expected_indices"),
    [
        (("cd-8", "Dapi"), ("DAPI", "CD8"), (1, 0)),
        (("2021_B8", "2021_B4"), ("2020_B4", "2020_B8"), (1, 0)),
        (("Blank", "DAPI", "Blank"), ("DAPI", "Blank", "Blank"), (1, 0, 2)),
        (("", "DAPI"), ("DAPI", "CD8"), (1, 0)),
        (("", "", "DAPI"), ("DAPI", "CD8"), None),
        (("DAPI",), ("DAPI", "CD8"), None),
        (("CD8",), ("DAPI",), None),
    ],
)
def test_channel_name_matching(names, expected_names, expected_indices):
    assert match_channel_names(names, expected_names) == expected_indices


@pytest.mark.parametrize("depth", [0, 2])
def test_dataset_reads_channels_in_the_most_frequent_order(tmp_path, depth):
    for stem, step in ("a", -1), ("b", 1), ("c", 1):
        values = np.stack([CHANNELS[::step]] * depth) if depth else CHANNELS[::step]
        save_ome_channels(tmp_path / f"images/{stem}.tif", values, NAMES[::step])
        (tmp_path / "masks").mkdir(exist_ok=True)
        tifffile.imwrite(tmp_path / f"masks/{stem}.tif", np.stack([MASK] * depth) if depth else MASK)
    dataset = FolderDataset(tmp_path)
    reference = ReferenceMetadata.from_metadata(dataset.metadata)
    assert reference.channel_names == NAMES
    for (image, _), metadata in zip(dataset, dataset.metadata, strict=True):
        assert image.equal(torch.from_numpy(CHANNELS) / 255)
        assert reference.convert_units(metadata.slice.image if depth else image, metadata).equal(image)


def test_training_refuses_other_channels_unless_matching_is_disabled(tmp_path):
    for stem, names in ("a", NAMES[:2]), ("b", NAMES[2:]):
        save_ome_channels(tmp_path / f"images/{stem}.tif", CHANNELS[:2], names)
        save_image(MASK, tmp_path / f"masks/{stem}.png")
    with pytest.raises(InputError, match=r"b\.tif: has the channels 'CD4', 'Ki67'"):
        check_dataset(folder.load(tmp_path))
    assert len(check_dataset(folder.load(tmp_path), match_channels=False).classes) == 2


COUNTS = CHANNELS[:2].transpose(1, 2, 0).astype(np.uint16) * 12
SCALED_ENCODINGS = {
    "scale": (COUNTS, (1e-4, 1e-4), (0, 0)),
    "scale and offset": (COUNTS + 1000, (1e-4, 1e-4), (-0.1, -0.1)),
    "per band": (COUNTS * np.uint16([2, 1]) + np.uint16([0, 500]), (5e-5, 1e-4), (0, -0.05)),
    "physical floats": (COUNTS * np.float32(1e-4), (1, 1), (0, 0)),
    "untagged counts": (COUNTS, (1, 1), (0, 0)),
    "counts with an offset": (COUNTS + 1000, (1, 1), (-1000, -1000)),
}


def save_scaled_bands(directory, encoding):
    pixels, scales, offsets = SCALED_ENCODINGS[encoding]
    with rasterio.open(path := save_geotiff(pixels, directory / f"{encoding}.tif"), "r+") as file:
        file.scales, file.offsets = scales, offsets
    return path


@pytest.mark.parametrize(
    "encodings",
    [
        ("scale", "scale and offset"),
        ("scale and offset", "per band"),
        ("scale and offset", "physical floats"),
        ("scale", "untagged counts"),
        ("untagged counts", "counts with an offset"),
    ],
)
def test_band_scaling_converts_to_training_values(tmp_path, encodings):
    images = [read_with_metadata(save_scaled_bands(tmp_path, encoding)) for encoding in encodings]
    for (expected, metadata), other in images, images[::-1]:
        converted = ReferenceMetadata.from_metadata([metadata]).convert_units(*other)
        torch.testing.assert_close(converted, expected, atol=1e-6, rtol=0)


def test_dark_tile_without_scale_tags_keeps_its_counts(tmp_path):
    reference = ReferenceMetadata.from_metadata([read_with_metadata(save_scaled_bands(tmp_path, "scale"))[1]])
    image, metadata = read_with_metadata(save_geotiff(COUNTS // 500, tmp_path / "dark.tif"))
    assert reference.convert_units(image, metadata) is image


def test_unknown_band_offset_is_refused_except_by_earlier_models(tmp_path):
    reference = ReferenceMetadata.from_metadata(
        [read_with_metadata(save_scaled_bands(tmp_path, "untagged counts"))[1]]
    )
    image, metadata = read_with_metadata(path := save_scaled_bands(tmp_path, "scale and offset"))
    with pytest.raises(InputError, match=r"offset -0\.1.*gdal_edit"):
        reference.convert_units(image, metadata)
    assert reference.model_copy(update={"scaling": ()}).convert_units(image, metadata) is image
    np.testing.assert_allclose(open_intensity_array(path), COUNTS * 1e-4, atol=1e-6)


def test_nifti_mask_is_rounded_within_its_slope(tmp_path):
    image, mask = make_volume(0)
    save_nifti(image[..., 0], tmp_path / "images/a.nii")
    (tmp_path / "masks").mkdir()
    mask_path = tmp_path / "masks/a.nii"
    make_nifti(mask).to_filename(mask_path)
    expected = torch.stack([labels for _, labels in FolderDataset(tmp_path)])
    make_nifti(mask.astype(np.float32)).to_filename(mask_path, dtype=np.uint8)
    assert np.abs(nibabel.load(mask_path).get_fdata().T - mask).max() > 1e-3
    assert torch.stack([labels for _, labels in FolderDataset(tmp_path)]).equal(expected)
    make_nifti(mask / np.float32(mask.max())).to_filename(mask_path, dtype=np.uint8)
    with pytest.raises(InputError, match="must contain integers"):
        FolderDataset(tmp_path)


EARTH_RADIUS, ECCENTRICITY_SQUARED = 6_378_137, 0.00669438
MERCATOR_Y_AT_60_DEGREES = EARTH_RADIUS * math.asinh(math.tan(math.radians(60)))
UTM_ORIGIN = Affine.translation(5e5, 5e6)
MAP_CASES = {
    "utm": (UTM_CRS, UTM_ORIGIN @ Affine.scale(10, -30), (30, 10)),
    "south up": (UTM_CRS, UTM_ORIGIN @ Affine.scale(10, 30), (30, 10)),
    "rotated": (UTM_CRS, UTM_ORIGIN @ Affine.rotation(30) @ Affine.scale(10, -30), (30, 10)),
    "feet": ("EPSG:2263", Affine(2, 0, 1e6, 0, -2, 2e5), (2 * 1200 / 3937,) * 2),
    "local": ('LOCAL_CS["site",UNIT["metre",1]]', Affine(2, 0, 0, 0, -2, 0), (2, 2)),
    "sheared equal-area": ("ESRI:54008", Affine(500, 0, 8e6, 0, -500, 6e6), (500, 500)),
    "web mercator": ("EPSG:3857", Affine(10, 0, 0, 0, -10, MERCATOR_Y_AT_60_DEGREES), (5.0042, 5.0126)),
    "degrees": ("EPSG:4326", Affine(1e-4, 0, 0, 0, -1e-4, 60), (11.1412, 5.5800)),
}


@pytest.mark.parametrize(("crs", "transform", "expected"), MAP_CASES.values(), ids=MAP_CASES)
def test_map_pixel_size_is_in_metres_on_the_ground(tmp_path, crs, transform, expected):
    header = read_header(
        path := save_geotiff(MASK, tmp_path / "a.tif", crs, transform, GEOTIFF_VERSION="1.1")
    )
    assert np.divide(header.pixel_size, 1e6) == pytest.approx(expected, rel=1e-4)
    scale = get_measurement_scale(path, header)
    assert (scale.unit, scale.spacing, scale.get_relative_areas) == (
        "m",
        pytest.approx(expected, rel=1e-4),
        None,
    )


def test_pixel_areas_of_a_wide_map_sum_to_the_area_of_the_ellipsoid_zone(tmp_path):
    transform = Affine(1000, 0, 0, 0, -MERCATOR_Y_AT_60_DEGREES / 300, MERCATOR_Y_AT_60_DEGREES)
    path = save_geotiff(np.zeros((300, 8), np.uint8), tmp_path / "a.tif", "EPSG:3857", transform)
    scale = get_measurement_scale(path, read_header(path))
    area = scale.get_relative_areas(np.indices((300, 8)).reshape(2, -1).T).sum() * math.prod(scale.spacing)
    latitudes = np.radians(np.linspace(0, 60, 1000))
    area_elements = np.cos(latitudes) / (1 - ECCENTRICITY_SQUARED * np.sin(latitudes) ** 2) ** 2
    expected = 8000 * EARTH_RADIUS * (1 - ECCENTRICITY_SQUARED) * np.trapezoid(area_elements, latitudes)
    assert area == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(
    ("tag_code", "text", "expected_row_count"),
    [
        (34682, "[Image]\nResolutionX=24\nResolutionY=13\n", 3),
        (34682, "[Image]\nResolutionX=24\nResolutionY=16\n", 0),
        (34682, "[Image]\nResolutionX=12\nResolutionY=8\n", 0),
        (50431, "[MAIN]\r\nImageStripSize=3\r\n", 3),
    ],
)
def test_databar_is_nodata(tmp_path, tag_code, text, expected_row_count):
    tifffile.imwrite(
        path := tmp_path / "a.tif", CHANNELS[0], extratags=[(tag_code, "B", len(text), text.encode())]
    )
    expected = np.indices(MASK.shape)[0] >= len(MASK) - expected_row_count
    np.testing.assert_array_equal(read_with_metadata(path)[0][0].isnan(), expected)
    if expected_row_count:
        window = Window.from_corner((10, 2), (5, 4))
        np.testing.assert_array_equal(decode_raster(path, window).missing_mask, expected[window])


OME_SIZES = {"axes": "ZYX", "PhysicalSizeX": 0.5, "PhysicalSizeY": 0.5}
IMAGEJ_STACK_OPTIONS = {"imagej": True, "resolution": (2, 2)}
SLICE_SPACING_CASES = {
    "ome": ({"ome": True}, OME_SIZES | {"PhysicalSizeZ": 2}, "um", (2, 0.5, 0.5)),
    "ome, no step": ({"ome": True}, OME_SIZES, "pixel", (1, 1, 1)),
    "ome, in pixels": (
        {"ome": True},
        OME_SIZES | {"PhysicalSizeZ": 2} | {f"PhysicalSize{axis}Unit": "pixel" for axis in "XYZ"},
        "pixel",
        (4, 1, 1),
    ),
    "imagej, zunit": (
        IMAGEJ_STACK_OPTIONS,
        {"axes": "ZYX", "unit": "um", "spacing": 2000, "zunit": "nm"},
        "um",
        (2, 0.5, 0.5),
    ),
    "imagej, no step": (IMAGEJ_STACK_OPTIONS, {"axes": "ZYX", "unit": "um"}, "pixel", (1, 1, 1)),
}


@pytest.mark.parametrize(
    ("options", "metadata", "expected_unit", "expected_spacing"),
    SLICE_SPACING_CASES.values(),
    ids=SLICE_SPACING_CASES,
)
def test_volumes_are_physical_only_with_a_stated_slice_spacing(
    tmp_path, options, metadata, expected_unit, expected_spacing
):
    tifffile.imwrite(path := tmp_path / "a.tif", CHANNELS[:2], metadata=metadata, **options)
    scale = get_measurement_scale(path, read_header(path))
    assert (scale.unit, scale.spacing) == (expected_unit, pytest.approx(expected_spacing))
