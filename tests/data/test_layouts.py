"""Tests of the mask filenames, directory layouts and storage formats of other tools."""

import pickle

import numpy as np
import pytest
import tifffile
import zarr
from PIL import Image

from jcas_torch import UNLABELLED, FolderDataset, InputError
from jcas_torch.data import folder
from jcas_torch.data.validation import check_dataset
from tests.data.builders import (
    BINARY_MASKS,
    CLASS_NAMES,
    IMAGE_SIZE,
    IMAGES,
    MASKS,
    create_parent_directory,
    save_image,
    stack_labels,
    write_dataset,
)

SCRIBBLES = np.array(MASKS) + 1
SCRIBBLES[:, ::2] = 0


def write_images(root, name="images/p{}.png", indices=range(4)):
    for pixels, index in zip(IMAGES, indices, strict=False):
        save_image(pixels, root / name.format(index))
    return root


@pytest.mark.parametrize(
    ("image_template", "mask_template"),
    [
        ("images/{}/{}.png", "masks/{}/{}.png"),
        ("img_dir/{}/{}.png", "ann_dir/{}/{}.png"),
        ("{}/images/{}.png", "{}/labels/{}_gt.png"),
        ("{}_images/{}.png", "{}_masks/{}.png"),
        ("{}/{}.png", "{}_labels/{}.png"),
        ("{}/{}.png", "{}/{}_mask.png"),
    ],
)
def test_splits_are_inferred_from_directories(tmp_path, image_template, mask_template):
    split_stems = ("Train", "a"), ("Train", "b"), ("valid", "a"), ("test", "a")
    for split_and_stem, pixels, mask in zip(split_stems, IMAGES, MASKS, strict=True):
        save_image(pixels, tmp_path / image_template.format(*split_and_stem))
        save_image(mask, tmp_path / mask_template.format(*split_and_stem))
    splits = folder.load(tmp_path)
    assert [split.stems for _, split in splits.items()] == [["Train/a", "Train/b"], ["valid/a"], ["test/a"]]
    np.testing.assert_array_equal(np.concatenate([stack_labels(split) for _, split in splits.items()]), MASKS)
    assert not splits.notes
    (tmp_path / "test.txt").write_text(image_template.format("Train", "b"))
    assert len(folder.load(tmp_path).train) == 3


def test_directory_named_test_is_not_split_without_train_directory(tmp_path):
    for name in "control", "test", "train tracks":
        write_dataset(tmp_path, MASKS[:1], f"masks/{name}/{{}}.png", f"images/{name}/{{}}.png")
    save_image(MASKS[0], tmp_path / "test_masks/stray.png")
    assert len(folder.load(tmp_path).train) == 3


def test_roboflow_class_tables_are_read_from_split_directories(tmp_path):
    table = "Pixel Value, Class\n" + "\n".join(f"{value}, {name}" for value, name in enumerate(CLASS_NAMES))
    for split in "train", "valid":
        write_dataset(
            tmp_path / split, MASKS, "p{}_jpg.rf.0a_mask.png", "p{}_jpg.rf.0a.jpg", _classes_csv=table
        )
    assert FolderDataset(tmp_path, "val").classes == CLASS_NAMES
    (tmp_path / "valid/_classes.csv").write_text(table.replace("leaf", "petal"))
    with pytest.raises(InputError, match="differ"):
        FolderDataset(tmp_path)


def test_mask_directory_requires_image_directory(tmp_path):
    with pytest.raises(InputError, match="contains masks/, but no images/"):
        FolderDataset(write_dataset(tmp_path, image_name="photos/p{}.png"))


@pytest.mark.parametrize(
    "mask_template", ["p{}.png", "p{}_mask.ome.tif", "p{}.ome.tif.png", "p{}_Simple Segmentation.tif"]
)
def test_ome_suffix_is_ignored_in_stem_matching(tmp_path, mask_template):
    write_dataset(tmp_path, MASKS, f"masks/{mask_template}", "images/p{}.ome.tif", test_txt="p3")
    np.testing.assert_array_equal(stack_labels(FolderDataset(tmp_path, "train")), MASKS[:3])


@pytest.mark.parametrize(
    ("convert_mask", "expected"),
    [
        (lambda mask: mask.astype(">i8"), MASKS),
        (lambda mask: np.asfortranarray(mask, np.float32)[None], MASKS),
        (lambda mask: (mask > 0)[..., None], BINARY_MASKS),
    ],
)
def test_numpy_masks_are_decoded(tmp_path, convert_mask, expected):
    for index, mask in enumerate(MASKS):
        np.save(create_parent_directory(tmp_path / f"masks/p{index}.npy"), convert_mask(mask))
    dataset = FolderDataset(write_images(tmp_path))
    np.testing.assert_array_equal(stack_labels(dataset), expected)
    assert not dataset.notes


def test_invalid_numpy_masks_are_all_reported(tmp_path):
    np.save(create_parent_directory(write_images(tmp_path) / "masks/p0_seg.npy"), {"masks": MASKS[0]})
    np.save(tmp_path / "masks/p1.npy", np.eye(4)[MASKS[1]])
    np.save(tmp_path / "masks/p2.npy", MASKS[2])
    (tmp_path / "masks/p2.npy").write_bytes((tmp_path / "masks/p2.npy").read_bytes()[:500])
    np.lib.format.open_memmap(tmp_path / "masks/p3.npy", "w+", np.uint8, (13_000, 13_000))
    with pytest.raises(
        InputError, match=r"(?s)p0_seg.*Cellpose.*p1.*argmax.*p2.*damaged.*p3.*150 megapixels"
    ):
        FolderDataset(tmp_path)


def test_imagej_inverted_lut_does_not_change_labels(tmp_path):
    for index, mask in enumerate(BINARY_MASKS):
        options = {"photometric": "miniswhite", "metadata": None, "description": "ImageJ=1.54f\n"}
        tifffile.imwrite(create_parent_directory(tmp_path / f"masks/p{index}.tif"), 255 * mask, **options)
    np.testing.assert_array_equal(stack_labels(FolderDataset(write_images(tmp_path))), BINARY_MASKS)


def test_scribble_filename_in_mask_directory_requires_scribbles_option(tmp_path):
    write_dataset(tmp_path, SCRIBBLES, "labels/p{}_Labels.tiff")
    with pytest.raises(InputError, match=r"p0_Labels.*dataset\.scribbles=true"):
        FolderDataset(tmp_path)
    np.testing.assert_array_equal(stack_labels(FolderDataset(tmp_path, scribbles=True)), SCRIBBLES - 1)
    np.testing.assert_array_equal(stack_labels(FolderDataset(tmp_path, scribbles=False)), SCRIBBLES)


@pytest.mark.parametrize(
    ("name", "write_stack"),
    [
        ("Labels.tif", lambda path, stack: tifffile.imwrite(path, stack, photometric="minisblack")),
        ("Labels.tif", lambda path, stack: tifffile.imwrite(path, stack, photometric="rgb", planarconfig=2)),
        ("strokes.npy", np.save),
    ],
)
def test_stack_pages_match_images_in_natural_sort_order(tmp_path, name, write_stack):
    write_images(tmp_path, indices=[1, 2, 10, 11])
    write_stack(create_parent_directory(tmp_path / "scribbles" / name), SCRIBBLES.astype(np.uint32))
    dataset = pickle.loads(pickle.dumps(FolderDataset(tmp_path)))
    assert dataset.stems == ["p1", "p10", "p11", "p2"]
    assert dataset.samples[0].label_paths[0].name == name
    np.testing.assert_array_equal(stack_labels(dataset), SCRIBBLES[[0, 2, 3, 1]] - 1)
    with pytest.raises(InputError, match="4 pages, but its directory has 5 images"):
        FolderDataset(write_images(tmp_path, indices=[3]))


@pytest.mark.parametrize("name", ["stack.btf", "stack.gtif"])
def test_stack_pages_are_read_with_any_tiff_suffix(tmp_path, name):
    path = create_parent_directory(write_images(tmp_path) / "masks" / name)
    tifffile.imwrite(path, np.array(MASKS), photometric="minisblack", bigtiff=name.endswith(".btf"))
    np.testing.assert_array_equal(stack_labels(FolderDataset(tmp_path)), MASKS)


@pytest.mark.parametrize("name", ["masks/{name}/p{n}.png", "masks/{name}/p{n}_{name}.tif"])
def test_per_class_directories_are_merged(tmp_path, name):
    for index, mask in enumerate(MASKS):
        save_image(255 * BINARY_MASKS[index], tmp_path / name.format(name="leaf", n=index))
        for label in set(np.unique(mask)) - {0, 1}:
            save_image(np.uint8(mask == label), tmp_path / name.format(name=CLASS_NAMES[label], n=index))
    assert FolderDataset(write_images(tmp_path)).classes == ["background", "fruit", "leaf", "stem"]
    (tmp_path / "classes.txt").write_text("leaf\nstem\nfruit")
    # In image 2, the fruit and leaf masks are identical, so their z-order is unspecified.
    np.testing.assert_array_equal(
        stack_labels(FolderDataset(tmp_path))[[0, 1, 3]], np.array(MASKS)[[0, 1, 3]]
    )


def test_multiclass_masks_are_rejected_in_per_class_directories(tmp_path):
    for name in "first", "second":
        write_dataset(tmp_path, mask_name=f"masks/{name}/p{{}}.png")
        if name == "first":
            np.testing.assert_array_equal(stack_labels(FolderDataset(tmp_path)), MASKS)
    with pytest.raises(InputError, match=r"first: masks in a per-class directory.*dataset\.merge=true"):
        FolderDataset(tmp_path)


def make_exif(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return exif


def test_ambiguous_exif_orientation_requires_drawn_on_option(tmp_path):
    save_image(IMAGES[1], write_dataset(tmp_path) / "images/p1.png", exif=make_exif(3))
    with pytest.raises(InputError, match=r"EXIF.*p1.*dataset\.drawn_on"):
        FolderDataset(tmp_path)
    np.testing.assert_array_equal(FolderDataset(tmp_path, drawn_on="upright")[1][1], MASKS[1])
    np.testing.assert_array_equal(FolderDataset(tmp_path, drawn_on="stored")[1][1], np.rot90(MASKS[1], 2))
    save_image(MASKS[1], tmp_path / "masks/p1.png", exif=make_exif(3))
    np.testing.assert_array_equal(FolderDataset(tmp_path)[1][1], np.rot90(MASKS[1], 2))


@pytest.mark.parametrize("image_template", ["p{}.jpg", "p{}.tif"])
@pytest.mark.parametrize("exif_applied", [False, True])
def test_annotation_orientation_is_inferred_from_90_degree_rotation(tmp_path, image_template, exif_applied):
    upright_masks = [np.rot90(MASKS[0], -1), np.rot90(MASKS[1], 2)]
    for index, orientation in enumerate([6, 3]):
        save_image(
            IMAGES[index], tmp_path / "images" / image_template.format(index), exif=make_exif(orientation)
        )
        save_image((upright_masks if exif_applied else MASKS)[index], tmp_path / f"masks/p{index}.png")
    check_dataset(splits := folder.load(tmp_path))
    for (_, mask), expected in zip(splits.train, upright_masks, strict=True):
        np.testing.assert_array_equal(mask, expected)


@pytest.mark.parametrize("exif_applied", [False, True])
def test_zarr_mask_is_aligned_to_exif_rotated_image(tmp_path, exif_applied):
    save_image(IMAGES[0], tmp_path / "images/p0.jpg", exif=make_exif(6))
    upright_mask = np.rot90(MASKS[0], -1)
    zarr.save_array(tmp_path / "masks/p0.zarr", upright_mask if exif_applied else MASKS[0])
    np.testing.assert_array_equal(FolderDataset(tmp_path)[0][1], upright_mask)


def test_per_class_masks_are_painted_in_descending_order_of_area(tmp_path):
    """The width is not a multiple of 8, because each row is stored as bits."""
    save_image(IMAGES[0][:, :61], tmp_path / "images/p0.png")
    expected = np.zeros((48, 61), np.uint8)
    for name, label, start in ("leaf", 2, 10), ("fruit", 1, 40):
        expected[start:, start:] = label
        save_image(np.uint8(expected == label), tmp_path / f"masks/{name}/p0.png")
    np.testing.assert_array_equal(FolderDataset(tmp_path)[0][1], expected)
    save_image(np.uint8(MASKS[0] == 1), tmp_path / "masks/leaf/p0.png")
    with pytest.raises(InputError, match=r"leaf.p0\.png: the labels are 64×48"):
        FolderDataset(tmp_path)[0]


def test_per_class_scribbles_leave_uncovered_pixels_unlabelled(tmp_path):
    for name, row in ("background", 3), ("leaf", 9):
        save_image(np.uint8(np.indices(IMAGE_SIZE)[0] == row), tmp_path / f"masks/{name}/p0.png")
    dataset = FolderDataset(write_images(tmp_path), scribbles=True)
    assert dataset.classes == ["background", "leaf"]
    assert dataset[0][1][[3, 9, 0], 0].tolist() == [0, 1, UNLABELLED]
