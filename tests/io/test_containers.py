"""Files that hold several images: series, wells, stage positions, previews and embedded labels."""

import numpy as np
import pytest
import tifffile
import zarr

from jcas_torch import FolderDataset, InputError
from jcas_torch.io.formats import tiff
from jcas_torch.io.image import decode_raster, find_images, open_intensity_array
from jcas_torch.io.registry import find_skipped_images, format_skipped_warnings, read_header, select_writer
from jcas_torch.measurement.scale import get_measurement_scale
from jcas_torch.utils.filesystem import compute_digest
from tests.data.builders import save_image
from tests.maps import GRID_TRANSFORM, save_geotiff

IMAGES = np.random.default_rng(0).integers(0, 256, (4, 32, 48), np.uint8)
MASKS = (IMAGES > 128).astype(np.uint8)


def read_images(directory):
    """Return the single-channel pixels of each image under `directory`, by name."""
    return {path.name: decode_raster(path).pixels[..., 0] for path in find_images(directory)}


def save_series(path, arrays, options=None, **writer_options):
    path.parent.mkdir(parents=True, exist_ok=True)
    with tifffile.TiffWriter(path, **writer_options) as file:
        for array, write_options in zip(arrays, options or [{}] * len(arrays), strict=True):
            file.write(array, **write_options)
    return path


def add_multiscale(group, values, scale=(1, 1), translation=None, unit="micrometer", name=None):
    """Make `group` an OME-Zarr 0.4 image."""
    group.create_array("0", data=np.ascontiguousarray(values))
    transforms = [{"type": "scale", "scale": scale}]
    transforms += [{"type": "translation", "translation": translation}] if translation else []
    axes = [{"name": axis, "type": "space", "unit": unit} for axis in "zyx"[-values.ndim :]]
    datasets = [{"path": "0", "coordinateTransformations": transforms}]
    group.attrs["multiscales"] = [{"version": "0.4", "name": name, "axes": axes, "datasets": datasets}]
    return group


def create_group(path, **attributes):
    return zarr.create_group(path, zarr_format=2, attributes=attributes)


def add_labels(group, values_by_name, scale=(1, 1)):
    labels = group.create_group("labels", attributes={"labels": list(values_by_name)})
    for name, values in values_by_name.items():
        add_multiscale(labels.create_group(name), values, scale)


def test_each_ome_series_is_an_image_with_its_own_metadata(tmp_path):
    arrays = [IMAGES[0], IMAGES[1], IMAGES[2, :16, :24], IMAGES[3]]
    options = [{"metadata": {"PhysicalSizeX": size, "PhysicalSizeY": size}} for size in (1, 2, 3)]
    save_series(tmp_path / "a.ome.tif", arrays, [*options, {"metadata": {"Name": "macro image"}}])
    np.testing.assert_equal(
        read_images(tmp_path), {f"a@{index}.ome.tif": arrays[index] for index in range(3)}
    )
    paths = find_images(tmp_path)
    assert [read_header(path).pixel_size for path in paths] == [(1, 1), (2, 2), (3, 3)]
    assert len(set(map(compute_digest, paths))) == 3
    for name in "a.ome.tif", "a@3.ome.tif":
        with pytest.raises(InputError, match=r"contains 3 images.*a@0\.ome\.tif, a@1\.ome\.tif, a@2"):
            decode_raster(tmp_path / name)


def test_container_is_parsed_once_until_it_changes(tmp_path, monkeypatch):
    opened_paths, open_images = [], tiff.open_images
    monkeypatch.setattr(tiff, "open_images", lambda path: opened_paths.append(path) or open_images(path))
    save_series(tmp_path / "a.ome.tif", IMAGES)
    assert (len(read_images(tmp_path)), len(opened_paths)) == (4, 1)
    save_series(tmp_path / "a.ome.tif", IMAGES[:1:-1])
    np.testing.assert_equal(read_images(tmp_path), {"a@0.ome.tif": IMAGES[3], "a@1.ome.tif": IMAGES[2]})


THUMBNAIL = IMAGES[0, ::4, ::4]
PREVIEW_CASES = {
    "reduced flag": (IMAGES[1, :10, :40], {"subfiletype": 1}, {}),
    "same aspect ratio": (THUMBNAIL, {}, {}),
    "other pixel type": (np.dstack([IMAGES[1, :20, :20]] * 3), {}, {}),
    "ome name": (THUMBNAIL, {"metadata": {"Name": "slide thumbnail"}}, {"ome": True}),
    "ome overview of the same size": (IMAGES[1], {"metadata": {"Name": "Overview"}}, {"ome": True}),
}


@pytest.mark.parametrize(("preview", "options", "writer_options"), PREVIEW_CASES.values(), ids=PREVIEW_CASES)
def test_preview_before_data_is_skipped(tmp_path, preview, options, writer_options):
    save_series(tmp_path / "a.tif", [preview, IMAGES[0]], [options, {}], **writer_options)
    np.testing.assert_equal(read_images(tmp_path), {"a.tif": IMAGES[0]})


def test_unnamed_series_of_equal_shape_are_ambiguous(tmp_path):
    save_series(tmp_path / "a.tif", IMAGES[:2])
    with pytest.raises(InputError, match="2 images, each saved as a series"):
        read_images(tmp_path)


def test_each_page_of_a_geotiff_has_its_own_grid(tmp_path):
    save_geotiff(IMAGES[0], path := tmp_path / "a.tif")
    save_geotiff(
        IMAGES[1, :20], path, transform=GRID_TRANSFORM @ GRID_TRANSFORM.scale(3), APPEND_SUBDATASET="YES"
    )
    assert [read_header(path).pixel_size for path in find_images(tmp_path)] == [(1e7, 1e7), (3e7, 3e7)]


def save_multifile_ome(directory, file_indices_by_image, has_companion=False):
    """Save each of `IMAGES` that is listed as one file. The files of an OME image are its channels."""

    def format_image(image_index, file_indices):
        blocks = "".join(
            f'<TiffData FirstC="{channel}" IFD="0"><UUID FileName="p{index}.ome.tif">urn:uuid:{index}</UUID>'
            "</TiffData>"
            for channel, index in enumerate(file_indices)
        )
        return (
            f'<Image ID="Image:{image_index}"><Pixels DimensionOrder="XYCZT" Type="uint8" SizeX="48" '
            f'SizeY="32" SizeZ="1" SizeT="1" SizeC="{len(file_indices)}" PhysicalSizeX="{image_index + 1}" '
            f'PhysicalSizeY="1">{blocks}</Pixels></Image>'
        )

    def format_xml(index, content):
        namespace = "http://www.openmicroscopy.org/Schemas/OME/2016-06"
        return f'<?xml version="1.0"?><OME xmlns="{namespace}" UUID="urn:uuid:{index}">{content}</OME>'

    content = "".join(format_image(*item) for item in enumerate(file_indices_by_image))
    if has_companion:
        (directory / "p.companion.ome").write_text(format_xml("c", content))
        content = '<BinaryOnly MetadataFile="p.companion.ome" UUID="urn:uuid:c"/>'
    for index in np.ravel(file_indices_by_image):
        description = format_xml(index, content)
        tifffile.imwrite(
            directory / f"p{index}.ome.tif", IMAGES[index], description=description, metadata=None
        )


@pytest.mark.parametrize("has_companion", [False, True])
def test_each_stage_position_file_gives_its_own_image(tmp_path, has_companion):
    save_multifile_ome(tmp_path, [[0], [1], [2]], has_companion)
    (tmp_path / "p0.ome.tif").unlink()
    (tmp_path / "p2.ome.tif").rename(tmp_path / "renamed.ome.tif")
    np.testing.assert_equal(read_images(tmp_path), {"p1.ome.tif": IMAGES[1], "renamed.ome.tif": IMAGES[2]})
    assert [read_header(path).pixel_size for path in find_images(tmp_path)] == [(1, 2), (1, 3)]


def test_image_with_a_file_for_each_channel_is_listed_once(tmp_path):
    save_multifile_ome(tmp_path, [[0, 1], [2, 3]])
    paths = find_images(tmp_path)
    assert [path.name for path in paths] == ["p0.ome.tif", "p2.ome.tif"]
    np.testing.assert_array_equal(decode_raster(paths[1]).pixels, np.dstack(IMAGES[2:]))
    (tmp_path / "p3.ome.tif").unlink()
    with pytest.raises(InputError, match="channels are missing"):
        decode_raster(paths[1])


def test_each_field_of_each_well_is_an_image(tmp_path):
    plate = create_group(tmp_path / "a.zarr", plate={"wells": [{"path": f"A/{name}"} for name in "123"]})
    for column, images in ("1", IMAGES[:2]), ("2", IMAGES[2:3]):
        fields = [{"path": str(index)} for index in range(len(images))]
        well = plate.create_group(f"A/{column}", attributes={"well": {"images": fields}})
        for index, image in enumerate(images):
            add_multiscale(well.create_group(str(index)), image)
    *paths, missing_path = find_images(tmp_path)
    assert [path.name for path in paths] == ["a@A+1+0.zarr", "a@A+1+1.zarr", "a@A+2+0.zarr"]
    np.testing.assert_array_equal([decode_raster(path).pixels[..., 0] for path in paths], IMAGES[:3])
    with pytest.raises(InputError, match=r"a@A\+3\.zarr: cannot be read"):
        decode_raster(missing_path)
    digests = list(map(compute_digest, paths))
    plate["A/2/0/0"][0, 0] += 1
    assert [compute_digest(path) == digest for path, digest in zip(paths, digests, strict=True)] == [1, 1, 0]


@pytest.mark.parametrize("attributes", [{"bioformats2raw.layout": 3}, {}])
def test_zarr_series_exclude_slide_overview(tmp_path, attributes):
    root = create_group(tmp_path / "a.zarr", **attributes)
    for index, name in enumerate(["macro image", "scan"]):
        add_multiscale(root.create_group(str(index)), IMAGES[index], name=name)
    np.testing.assert_equal(read_images(tmp_path), {"a.zarr": IMAGES[1]})
    add_multiscale(root.create_group("2"), IMAGES[2])
    np.testing.assert_equal(read_images(tmp_path), {"a@1.zarr": IMAGES[1], "a@2.zarr": IMAGES[2]})


def save_zarr_version_4(path):
    add_multiscale(create_group(path), IMAGES, (2000, 500, 250), (3000, 2000, 1000), "nanometer")


def save_zarr_version_6(path):
    group = zarr.create_group(path)
    group.create_array("s0", data=IMAGES)
    steps = [{"type": "scale", "scale": [2, 0.5, 0.25]}, {"type": "translation", "translation": [3, 2, 1]}]
    transform = {
        "type": "sequence",
        "transformations": steps,
        "input": {"path": "s0"},
        "output": {"name": "b"},
    }
    systems = [
        {"name": name, "axes": [{"name": axis, "type": "space", "unit": unit} for axis in "zyx"]}
        for name, unit in (("a", "millimeter"), ("b", "micrometer"))
    ]
    datasets = [{"path": "s0", "coordinateTransformations": [transform]}]
    group.attrs["ome"] = {
        "version": "0.6",
        "multiscales": [{"coordinateSystems": systems, "datasets": datasets}],
    }


@pytest.mark.parametrize("save_zarr", [save_zarr_version_4, save_zarr_version_6])
def test_zarr_scale_and_translation_reach_measurements_and_mask(tmp_path, save_zarr):
    save_zarr(path := tmp_path / "a.zarr")
    select_writer(path).write_mask(mask_path := tmp_path / "mask.zarr", MASKS)
    np.testing.assert_array_equal(open_intensity_array(mask_path)[..., 0], MASKS)
    for checked_path in path, mask_path:
        scale = get_measurement_scale(checked_path, read_header(checked_path))
        assert (scale.unit, scale.spacing) == ("um", pytest.approx((2, 0.5, 0.25)))
        np.testing.assert_allclose(scale.pixel_to_world @ [1, 2, 8, 1], [3, 3, 5])


def read_masks(root):
    dataset = FolderDataset(root)
    return {stem: mask.numpy() for stem, (_, mask) in zip(dataset.stems, dataset, strict=True)}


def test_labels_group_gives_masks_at_any_resolution(tmp_path):
    coarse_mask = MASKS[1, ::2, ::2]
    add_labels(add_multiscale(create_group(tmp_path / "a.zarr"), IMAGES[0]), {"tissue": MASKS[0]})
    add_labels(add_multiscale(create_group(tmp_path / "b.zarr"), IMAGES[1]), {"tissue": coarse_mask}, (2, 2))
    np.testing.assert_equal(read_masks(tmp_path), {"a": MASKS[0], "b": coarse_mask.repeat(2, 0).repeat(2, 1)})


def test_several_label_images_are_ambiguous(tmp_path):
    group = add_multiscale(create_group(tmp_path / "images/a.zarr"), IMAGES[0])
    add_labels(group, {"nuclei": MASKS[0], "cells": MASKS[1]})
    with pytest.raises(InputError, match=r"labels/nuclei, labels/cells.*masks/a\.zarr"):
        FolderDataset(tmp_path)
    (tmp_path / "masks").mkdir()
    (tmp_path / "images/a.zarr/labels/cells").rename(tmp_path / "masks/a.zarr")
    np.testing.assert_equal(read_masks(tmp_path), {"a": MASKS[1]})


def test_series_are_labelled_by_name_or_by_a_container_of_masks(tmp_path):
    for name in "ab":
        save_series(tmp_path / f"images/{name}.ome.tif", IMAGES[:2])
    save_image(MASKS[0], tmp_path / "masks/a@1.png")
    save_series(tmp_path / "masks/b.ome.tif", MASKS[1:3])
    np.testing.assert_equal(
        read_masks(tmp_path), {"a@1.ome": MASKS[0], "b@0.ome": MASKS[1], "b@1.ome": MASKS[2]}
    )


@pytest.mark.parametrize(
    ("name", "expected_pattern"),
    [
        ("a.czi", "Zeiss CZI.*bfconvert"),
        ("a.seg.nrrd", "NRRD.*NIfTI"),
        ("a.ome.zarr.zip", "zipped Zarr.*unpack"),
        ("a.mp4", "video.*frames"),
    ],
)
def test_unsupported_format_is_named_with_advice(tmp_path, name, expected_pattern):
    (tmp_path / name).write_text("x")
    with pytest.raises(InputError, match=expected_pattern) as error:
        decode_raster(tmp_path / name)
    [warning] = format_skipped_warnings(find_skipped_images(tmp_path))
    assert str(error.value).partition(": is ")[2] in warning


def test_slices_saved_as_colour_planes_are_refused_with_working_advice(tmp_path):
    for directory, values in ("images", IMAGES[:3]), ("masks", MASKS[:3]):
        save_series(
            tmp_path / directory / "a.tif", [values], [{"photometric": "rgb", "planarconfig": "separate"}]
        )
    with pytest.raises(InputError, match=r"a stack of 3 slices.*imagej=True"):
        FolderDataset(tmp_path)
    tifffile.imwrite(tmp_path / "images/a.tif", IMAGES[:3], imagej=True, metadata={"axes": "ZYX"})
    np.testing.assert_array_equal(list(read_masks(tmp_path).values()), MASKS[:3])


def test_file_with_a_member_name_does_not_hide_that_member(tmp_path):
    save_series(tmp_path / "a.ome.tif", IMAGES[:2])
    save_series(tmp_path / "a@0.ome.tif", IMAGES[2:3])
    with pytest.raises(InputError, match=r"rename .*a@0\.ome\.tif"):
        read_images(tmp_path)
