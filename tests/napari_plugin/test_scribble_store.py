import json
from pathlib import Path

import nibabel
import numpy as np
import pytest
import tifffile
import zarr
from PIL import Image

from jcas_torch import UNLABELLED, FolderDataset, InputError
from jcas_torch.io.raster import ORIENTATION_TAG, apply_orientation
from jcas_torch.napari_plugin import scribble_store
from jcas_torch.napari_plugin.scribble_store import ScribbleStore, add_image, read_image_array
from tests.data.builders import create_parent_directory, save_image
from tests.napari_plugin.conftest import IMAGE_SIZE
from tests.scenes import make_scene, make_scribbles

IMAGE, MASK = make_scene(0, size=IMAGE_SIZE)
STROKES = make_scribbles(MASK)[None]
CLASS_NAMES = {1: "lawn", 2: "brick", 3: "pond"}


def read_file_contents(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def save_tiff(array, path, **options):
    tifffile.imwrite(create_parent_directory(path), array, **({"photometric": "minisblack"} | options))
    return path


def write_annotations(directory, strokes=STROKES, names=CLASS_NAMES):
    store = ScribbleStore(directory)
    store.write_classes(names)
    store.write_strokes(0, strokes)
    store.release_lock()
    return store.root


@pytest.mark.parametrize(
    "names",
    [
        CLASS_NAMES,
        CLASS_NAMES | {4: "unused"},
        {1: "1: one", 2: "2: two", 3: "# Größe"},
        {1: "a", 2: "b", 3: "c", 9: "d"},
    ],
)
def test_strokes_and_class_names_round_trip_as_dataset(root, names):
    assert write_annotations(root, names=names) == root
    data, reopened_store = FolderDataset(root), ScribbleStore(root / "images")
    assert data.classes == list(names.values())
    assert data.stems == ["a"]
    assert np.array_equal(data[0][1], np.where(STROKES[0], MASK, UNLABELLED))
    assert reopened_store.read_classes({1, 2, 3}) == names
    assert np.array_equal(reopened_store.read_strokes(0, STROKES.shape), STROKES)


@pytest.mark.parametrize("name", ["", "lawn", "Ignore", "two\nlines"])
def test_invalid_class_name_is_rejected(root, name):
    with pytest.raises(InputError):
        ScribbleStore(write_annotations(root)).write_classes(CLASS_NAMES | {4: name})
    assert FolderDataset(root).classes == list(CLASS_NAMES.values())


def write_listed_mask(root):
    save_image(MASK, root / "masks/a.png")
    (root / "train.txt").write_text("a")


def write_labelme_annotation(root):
    shape = {"label": "brick", "shape_type": "polygon", "points": [[1, 1], [30, 1], [30, 30]]}
    (root / "images/a.json").write_text(json.dumps({"shapes": [shape], "imagePath": "a.png"}))


@pytest.mark.parametrize(
    "write_labels",
    [
        write_listed_mask,
        lambda root: save_image(MASK, root / "labels/a_Labels.png"),
        lambda root: save_image(MASK, root / "images/a_mask.png"),
        write_labelme_annotation,
    ],
    ids=["split list", "ambiguous masks", "beside the images", "outlines"],
)
def test_directory_with_other_labels_is_not_modified(root, write_labels):
    write_labels(root)
    original_contents = read_file_contents(root)
    sibling = write_annotations(root)
    assert read_file_contents(root) == original_contents
    assert sibling == root.with_name("data_strokes")
    assert FolderDataset(sibling).classes == list(CLASS_NAMES.values())
    assert ScribbleStore(root).annotated_indices == [0]


def test_strokes_train_with_masks_and_share_their_classes(root):
    save_image(MASK, root / "masks/b.png")
    (root / "classes.txt").write_text("lawn\nbrick\npond\n")
    original_contents, store = read_file_contents(root), ScribbleStore(root)
    assert store.read_classes(set()) == CLASS_NAMES
    with pytest.raises(InputError, match="'pond' is a class of the masks"):
        store.write_classes(CLASS_NAMES | {3: "lake"})
    store.write_classes(CLASS_NAMES | {4: "path"})
    store.write_strokes(0, np.where(STROKES == 3, 4, STROKES))
    data = FolderDataset(root)
    assert (data.stems, data.classes) == (["a", "b"], ["lawn", "brick", "pond", "path"])
    assert data[0][1].unique().tolist() == [0, 1, 3, UNLABELLED]
    assert read_file_contents(root).items() > original_contents.items()


def test_flat_image_directory_gets_no_new_files_and_needs_no_symlink(root):
    photo_directory = (root / "images").rename(root / "Größe photos")
    stroke_root = write_annotations(photo_directory)
    assert len(read_file_contents(photo_directory)) == 3
    assert not any(path.is_symlink() for path in root.rglob("*"))
    moved_root = root.rename(root.with_name("moved"))
    assert FolderDataset(moved_root / stroke_root.name).stems == ["a"]
    assert ScribbleStore(moved_root / photo_directory.name).annotated_indices == [0]


def test_missing_image_directory_error_names_the_file_to_edit(root):
    photo_directory = (root / "images").rename(root / "photos")
    stroke_root = write_annotations(photo_directory)
    new_directory = photo_directory.rename(root / "renamed")
    with pytest.raises(
        InputError, match=r"image_directory\.txt: .*'\.\./photos' is not an existing directory"
    ):
        FolderDataset(stroke_root)
    (stroke_root / "image_directory.txt").write_text(f'\N{BOM}"{new_directory}"\r\n', "utf-8")
    assert FolderDataset(stroke_root).stems == ["a"]


def test_released_stroke_directory_with_symlink_opens(root):
    photo_directory = (root / "images").rename(root / "photos")
    save_image(STROKES[0], root / "photos_strokes/scribbles/b.png")
    (root / "photos_strokes/images").symlink_to("../photos", True)
    assert np.array_equal(ScribbleStore(photo_directory).read_strokes(1), STROKES)


PAGES = np.stack([np.roll(STROKES[0], shift, 1) for shift in range(3)])


def test_napari_stack_is_loaded_and_split_on_first_save(root):
    path = save_tiff(PAGES.astype(np.uint32), root / "scribbles/Labels.tif")
    original_contents, store = path.read_bytes(), ScribbleStore(root)
    assert store.annotated_indices == [0, 1, 2]
    assert np.array_equal(store.read_strokes(2, STROKES.shape), PAGES[2:])
    store.convert_stroke_files()
    assert path.exists()
    store.write_strokes(1, STROKES)
    assert (root / "scribbles/.originals/1/Labels.tif").read_bytes() == original_contents
    masks = np.stack([mask for _, mask in FolderDataset(root)])
    assert np.array_equal(masks, PAGES[[0, 0, 2]] - np.uint8(1))


def test_strokes_saved_next_to_napari_stack_are_merged_with_it(root):
    save_tiff(PAGES, root / "scribbles/Labels.tif", photometric="rgb", planarconfig="separate")
    later_strokes, expected = np.zeros_like(PAGES[1]), PAGES.copy()
    later_strokes[:, 7] = expected[1, :, 7] = 3
    save_image(later_strokes, root / "scribbles/b.png")
    ScribbleStore(root).convert_stroke_files()
    assert np.array_equal(np.stack([mask for _, mask in FolderDataset(root)]), expected - np.uint8(1))


def test_napari_stack_with_wrong_page_count_is_rejected(root):
    save_tiff(PAGES[:2], root / "scribbles/Labels.tif")
    with pytest.raises(InputError, match="2 pages, but its directory has 3 images"):
        ScribbleStore(root)


@pytest.mark.parametrize("slice_count", [1, 3, 5])
def test_napari_labels_of_only_image_are_loaded(tmp_path, slice_count):
    add_image(tmp_path, "cells", VOLUME[:slice_count], "ZYX")
    strokes = STROKES.repeat(slice_count, 0)
    layout = {"photometric": "rgb", "planarconfig": "separate"} if slice_count == 3 else {}
    save_tiff(strokes.squeeze(), tmp_path / "scribbles/Labels.tif", **layout)
    assert len(FolderDataset(tmp_path)) == slice_count
    store = ScribbleStore(tmp_path)
    assert np.array_equal(store.read_strokes(0, strokes.shape), strokes)
    store.write_strokes(0, strokes)
    assert len(FolderDataset(tmp_path)) == slice_count


def test_erased_value_leaves_other_classes_and_a_backup(root):
    store = ScribbleStore(write_annotations(root))
    original_contents = (root / "scribbles/a.png").read_bytes()
    store.erase_value(2)
    store.write_classes({1: "lawn", 3: "pond"})
    data = FolderDataset(root)
    assert data.classes == ["lawn", "pond"]
    assert np.array_equal(data[0][1], np.array([UNLABELLED, 0, UNLABELLED, 1])[STROKES[0]])
    assert (root / "scribbles/.originals/1/a.png").read_bytes() == original_contents
    store.write_classes({})
    assert store.read_classes(set()) == {}


def test_external_stroke_file_is_loaded_and_backed_up(root):
    external_path = save_image(STROKES[0].astype(np.int32), root / "scribbles/a_Labels.tif")
    original_contents, store = external_path.read_bytes(), ScribbleStore(root)
    assert np.array_equal(store.read_strokes(0, STROKES.shape), STROKES)
    store.write_strokes(0, STROKES)
    assert (root / "scribbles/.originals/1/a_Labels.tif").read_bytes() == original_contents
    assert FolderDataset(root).stems == ["a"]


@pytest.mark.parametrize(
    "strokes", [IMAGE, 255 * (MASK > 0).astype(np.uint8), MASK.T], ids=["colours", "255", "size"]
)
def test_stroke_file_that_cannot_round_trip_is_rejected(root, strokes):
    save_image(strokes, root / "scribbles/a.png")
    with pytest.raises(InputError, match=r"scribbles.a\.png"):
        ScribbleStore(root).read_strokes(0, STROKES.shape)


def test_failed_write_preserves_previous_strokes(root, monkeypatch):
    def raise_disk_full(path, *_):
        path.write_bytes(b"half")
        raise OSError(28, "No space left on device")

    store, original_contents = ScribbleStore(write_annotations(root)), read_file_contents(root)
    monkeypatch.setattr(scribble_store, "write_stroke_file", raise_disk_full)
    with pytest.raises(InputError, match="No space left"):
        store.write_strokes(0, 0 * STROKES)
    assert read_file_contents(root) == original_contents


def test_lock_prevents_opening_directory_twice(root):
    first_store = ScribbleStore(root)
    with pytest.raises(InputError, match="another window"):
        ScribbleStore(root)
    first_store.release_lock()
    ScribbleStore(root)


VOLUME = np.stack([IMAGE[..., 0] + z for z in range(5)])


def write_ome_zarr(path, volume=VOLUME, axis_names="zyx"):
    group = zarr.create_group(path)
    group.create_array("0", data=volume)
    axes = [{"name": name, "type": "time" if name == "t" else "space"} for name in axis_names]
    group.attrs["multiscales"] = [{"axes": axes, "datasets": [{"path": "0"}]}]


def write_depth_first_zarr(path):
    write_ome_zarr(path, np.stack([VOLUME, VOLUME[:, ::-1]], 1), "ztyx")


def write_oriented_image(path, orientation, pixels=IMAGE):
    (exif := Image.Exif())[ORIENTATION_TAG] = orientation
    path.parent.mkdir(exist_ok=True)
    Image.fromarray(pixels).save(path, exif=exif)


def make_threshold_strokes(path):
    return 1 + (read_image_array(path)[..., 0] > 128).astype(np.uint8)


def assert_strokes_are_aligned(root, strokes):
    data = FolderDataset(root)
    assert len(data) == len(strokes)
    assert all(image[0][mask == 0].max() < image[0][mask == 1].min() for image, mask in data)
    assert np.array_equal(ScribbleStore(root).read_strokes(0, strokes.shape), strokes)


@pytest.mark.parametrize(
    ("name", "write_image"),
    [
        ("a.tif", lambda path: tifffile.imwrite(path, VOLUME, imagej=True, metadata={"axes": "ZYX"})),
        ("a.tif", lambda path: add_image(path.parents[1], "a", np.stack([VOLUME] * 2), "CZYX")),
        ("a.tif", lambda path: add_image(path.parents[1], "a", VOLUME, "CYX")),
        ("a.nii.gz", lambda path: nibabel.save(nibabel.Nifti1Image(VOLUME, np.diag([3, -1, 1, 1])), path)),
        ("a.zarr", write_ome_zarr),
        ("a.zarr", lambda path: write_ome_zarr(path, VOLUME[:3])),
        ("a.zarr", write_depth_first_zarr),
    ],
    ids=["ImageJ", "hyperstack", "channels", "NIfTI", "Zarr", "three-slice Zarr", "depth-first Zarr"],
)
def test_saved_strokes_align_with_image_pixels(tmp_path, name, write_image):
    (tmp_path / "images").mkdir()
    write_image(path := Path(tmp_path, "images", name))
    strokes = make_threshold_strokes(path)
    assert_strokes_are_aligned(write_annotations(tmp_path, strokes, {1: "dark", 2: "bright"}), strokes)


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize(("name", "width"), [("a.jpg", 120), ("a.jpg", 96), ("a.tif", 96)])
def test_saved_strokes_align_under_every_exif_orientation(tmp_path, name, width, orientation):
    write_oriented_image(path := tmp_path / "images" / name, orientation, IMAGE[:, :width])
    strokes = make_threshold_strokes(path)
    assert_strokes_are_aligned(write_annotations(tmp_path, strokes, {1: "dark", 2: "bright"}), strokes)


@pytest.mark.parametrize("orientation", [3, 6])
@pytest.mark.parametrize("filename", ["a.png", "a_Labels.tif"], ids=["released", "napari"])
def test_strokes_without_orientation_tag_are_converted(tmp_path, filename, orientation):
    write_oriented_image(path := tmp_path / "images/a.jpg", orientation)
    strokes = make_threshold_strokes(path)
    stored_strokes = apply_orientation(strokes[0], {3: 3, 6: 8}[orientation])
    save_image(strokes[0] if filename == "a.png" else stored_strokes, tmp_path / "scribbles" / filename)
    (store := ScribbleStore(tmp_path)).convert_stroke_files()
    store.release_lock()
    assert_strokes_are_aligned(tmp_path, strokes)


def test_released_strokes_of_depth_first_zarr_are_converted(tmp_path):
    write_depth_first_zarr(path := tmp_path / "images/a.zarr")
    strokes = make_threshold_strokes(path)
    save_tiff(strokes, tmp_path / "scribbles/a.tif", metadata=None)
    (store := ScribbleStore(tmp_path)).convert_stroke_files()
    store.release_lock()
    assert_strokes_are_aligned(tmp_path, strokes)


def test_add_image_never_overwrites_existing_file(root):
    original_contents = read_file_contents(root)
    path = add_image(root, "a", IMAGE[::-1], "YXS")
    assert path.name == "a-2.tif" == add_image(root, "a", IMAGE[::-1], "YXS").name
    assert read_file_contents(root).items() > original_contents.items()
    assert np.array_equal(read_image_array(path)[0], IMAGE[::-1])
