import base64
import io
import json
from functools import partial

import numpy as np
import pytest
from PIL import Image
from pycocotools import mask as rle

from jcas_torch import UNLABELLED, FolderDataset, InputError
from jcas_torch.data import folder
from jcas_torch.data.annotations.rasterization import Patch, paint_patches
from jcas_torch.geometry import Window
from tests.data.builders import IMAGE_SIZE, IMAGES, save_image, stack_labels, write_text_or_json

pytestmark = pytest.mark.filterwarnings("ignore:__array__ implementation:DeprecationWarning")


def write_labelme(root, *shapes, name="a", **fields):
    save_image(IMAGES[0], root / f"{name}.png")
    keys = "label", "shape_type", "points", "mask"
    content = {
        "shapes": [dict(zip(keys, shape, strict=False)) for shape in shapes],
        "imagePath": f"{name}.png",
    }
    content |= {"imageHeight": IMAGE_SIZE[0], "imageWidth": IMAGE_SIZE[1], "imageData": None}
    (root / f"{name}.json").write_text(json.dumps(content | fields), "utf-8-sig")
    return root


RECTANGLE_SHAPE = "rectangle", [[20, 15], [10, 5]]


def test_labelme_rasterizes_each_shape_type(tmp_path):
    patch = io.BytesIO()
    Image.fromarray(np.eye(3, dtype=np.uint8)).save(patch, "PNG")
    write_labelme(
        tmp_path,
        ("zebra", *RECTANGLE_SHAPE),
        ("ant", "polygon", [[15, 10], [30, 10], [30, 20], [15, 20]]),
        ("_background_", "rectangle", [[28, 18], [30, 20]]),
        ("__ignore__", "rectangle", [[0, 0], [3, 3]]),
        ("ant", "mask", [[40, 2], [42, 4]], base64.b64encode(patch.getvalue()).decode()),
    )
    write_labelme(
        tmp_path, ("zebra", "circle", [[30, 24], [30, 44]]), name="b", imagePath="C:\\old\\name.png"
    )
    expected = np.zeros(IMAGE_SIZE)
    expected[5:16, 10:21], expected[10:21, 15:31], expected[18:21, 28:31] = 2, 1, 0
    expected[:4, :4], expected[2:5, 40:43] = UNLABELLED, np.eye(3)
    dataset = FolderDataset(tmp_path)
    assert dataset.classes == ["background", "ant", "zebra"]
    np.testing.assert_array_equal(dataset[0][1], expected)
    assert (dataset[1][1] == 2).sum() == pytest.approx(np.pi * 20.5**2, rel=0.02)


def test_labelme_uses_class_list_and_can_ignore_background(tmp_path):
    (write_labelme(tmp_path, ("ant", *RECTANGLE_SHAPE)) / "labels.txt").write_text(
        "__ignore__\n_background_\nzebra\nant"
    )
    dataset = FolderDataset(tmp_path, unlabelled=[0])
    assert dataset.classes == ["zebra", "ant"]
    assert dataset[0][1].unique().tolist() == [1, UNLABELLED]
    with pytest.raises(InputError, match=r"a\.json.*'Ant' is not in labels\.txt"):
        FolderDataset(write_labelme(tmp_path, ("Ant", *RECTANGLE_SHAPE)))


@pytest.mark.parametrize(
    ("shape", "fields", "error_pattern"),
    [
        (("a", "cuboid", []), {}, "cuboid"),
        (("a", *RECTANGLE_SHAPE), {"imageWidth": 99}, "99×48"),
        ((None, *RECTANGLE_SHAPE), {}, "no name"),
        (("a", "point", [[np.nan, 1]]), {}, "NaN"),
        ((), {}, "'label'"),
    ],
)
def test_invalid_labelme_raises_input_error(tmp_path, shape, fields, error_pattern):
    with pytest.raises(InputError, match=f"a.json.*{error_pattern}"):
        stack_labels(FolderDataset(write_labelme(tmp_path, shape, **fields)))


def test_labelme_reports_duplicate_and_missing_images_together(tmp_path):
    write_labelme(tmp_path, ("ant", *RECTANGLE_SHAPE))
    write_text_or_json(tmp_path / "copy.json", {"shapes": [], "imagePath": "a.png"})
    write_text_or_json(tmp_path / "orphan.json", {"shapes": [], "imagePath": "missing.png"})
    with pytest.raises(
        InputError, match=r"(?s)copy\.json: a\.json labels the same image.*missing\.png, is not in"
    ):
        FolderDataset(tmp_path)


def write_coco(path, image_path, *shapes):
    save_image(IMAGES[0], image_path)
    content = {
        "images": [{"id": 7, "file_name": image_path.name, "height": IMAGE_SIZE[0], "width": IMAGE_SIZE[1]}],
        "categories": [{"id": 9, "name": "dog"}, {"id": 0, "name": "unused"}, {"id": 4, "name": "cat"}],
        "annotations": [
            {"id": 1, "image_id": 7, "category_id": category_id, "segmentation": segmentation}
            for category_id, segmentation in shapes
        ],
    }
    write_text_or_json(path, content)


SQUARE_POLYGON = [[10, 10, 20, 10, 20, 20, 10, 20]]


def test_coco_rasterizes_polygons_and_rle(tmp_path):
    region = np.zeros(IMAGE_SIZE, np.uint8, order="F")
    region[5:40, 8:30] = 1
    compressed_rle = {"size": IMAGE_SIZE, "counts": rle.encode(region)["counts"].decode()}
    uncompressed_rle = {"size": IMAGE_SIZE, "counts": [2, 3, IMAGE_SIZE[0] * IMAGE_SIZE[1] - 5]}
    write_coco(
        tmp_path / "annotations/all.json",
        tmp_path / "images/x/a.png",
        (9, SQUARE_POLYGON),
        (4, compressed_rle),
        (9, uncompressed_rle),
    )
    expected = region.copy()
    expected[10:20, 10:20] = expected[2:5, 0] = 2
    dataset = FolderDataset(tmp_path)
    assert dataset.classes == ["background", "cat", "dog"]
    assert dataset.legend.values == (0, 4, 9)
    np.testing.assert_array_equal(dataset[0][1], expected)


def test_coco_rle_decodes_only_covered_columns(tmp_path, monkeypatch):
    regions = np.zeros((3, *IMAGE_SIZE), np.uint8)
    regions[0, :, :2] = regions[1, 5:9, 30:32] = regions[2, -4:, -2:] = 1
    runs = [rle.encode(np.asfortranarray(region))["counts"].decode() for region in (*regions, 0 * regions[0])]
    write_coco(
        tmp_path / "a.json",
        tmp_path / "a.png",
        *((4, {"size": IMAGE_SIZE, "counts": counts}) for counts in runs),
    )
    widths, decode = [], rle.decode
    monkeypatch.setattr(rle, "decode", lambda runs: widths.append(runs["size"][1]) or decode(runs))
    np.testing.assert_array_equal(FolderDataset(tmp_path)[0][1], regions.sum(0))
    assert max(widths) == 2


@pytest.mark.parametrize("seed", range(10))
def test_coco_cropped_polygons_match_full_image_rasterization(tmp_path, seed):
    rng = np.random.default_rng(seed)
    polygons = (rng.uniform(0, 50, (3, 1, 2)) + rng.uniform(-15, 15, (3, 5, 2))).reshape(3, -1).tolist()
    write_coco(tmp_path / "a.json", tmp_path / "a.png", (4, polygons))
    expected = rle.decode(rle.merge(rle.frPyObjects(polygons, *IMAGE_SIZE)))
    np.testing.assert_array_equal(FolderDataset(tmp_path)[0][1], expected)


def test_coco_infers_splits_from_paths(tmp_path):
    for name in ("train", "valid", "test"):
        write_coco(tmp_path / name / "_annotations.coco.json", tmp_path / name / "a.png", (4, SQUARE_POLYGON))
    stems = {name: split.stems for name, split in folder.load(tmp_path).items()}
    assert stems == {"train": ["train/a"], "val": ["valid/a"], "test": ["test/a"]}


@pytest.mark.parametrize(
    ("shape", "error_pattern"),
    [
        ((4, []), "neither a segmentation nor a box"),
        ((5, SQUARE_POLYGON), "category 5"),
        ((4, {"size": IMAGE_SIZE, "counts": [1, 2]}), "run-length"),
        ((4, {"size": IMAGE_SIZE, "counts": "12"}), "run-length"),
        ((4, {"size": IMAGE_SIZE, "counts": "0oooo1"}), "run-length"),
        ((4, [[0, 0, 1e9, 0, 5, 5]]), "far outside"),
    ],
)
def test_invalid_coco_raises_input_error(tmp_path, shape, error_pattern):
    write_coco(tmp_path / "a.json", tmp_path / "a.png", shape)
    with pytest.raises(InputError, match=f"a.json.*{error_pattern}"):
        stack_labels(FolderDataset(tmp_path))


def test_patches_are_painted_by_descending_area_then_in_order():
    mask = np.zeros((1, 5), np.uint8)
    patches = [
        Patch(label, width, Window.from_corner((0, left), (1, width)), partial(np.ones, (1, width), bool))
        for label, left, width in [(1, 0, 2), (2, 0, 4), (3, 1, 2)]
    ]
    paint_patches(mask, patches)
    assert mask.tolist() == [[1, 3, 3, 2, 0]]
