"""Tests of outlines from QuPath, YOLO and CVAT, and of the errors for unsupported exports."""

import numpy as np
import pytest
from skimage.measure import points_in_poly

from jcas_torch import UNLABELLED, FolderDataset, InputError
from jcas_torch.data import folder
from jcas_torch.data.annotations import rasterization
from tests.data.builders import (
    IMAGE_SIZE,
    IMAGES,
    make_box_mask,
    make_ring,
    save_image,
    stack_labels,
    write_text_or_json,
)


@pytest.fixture
def root(tmp_path):
    save_image(IMAGES[0], tmp_path / "images/a.png")
    return tmp_path


def make_feature(name, geometry_type, coordinates, object_type="annotation"):
    properties = {"objectType": object_type} | ({"classification": {"name": name}} if name else {})
    return {
        "type": "Feature",
        "geometry": {"type": geometry_type, "coordinates": coordinates},
        "properties": properties,
    }


TUMOUR_FEATURE = make_feature("Tumor", "Polygon", [make_ring(4, 4, 40, 40), make_ring(8, 8, 12, 12)])
UNCLASSIFIED_FEATURE = make_feature(None, "Polygon", [make_ring(50, 0, 60, 9)])


@pytest.mark.parametrize("name", ["images/a.geojson", "a.png.json", "exported/a.geojson"])
@pytest.mark.parametrize("as_collection", [False, True])
def test_qupath_geometries_are_rasterized(root, name, as_collection):
    features = [
        make_feature("Stroma", "MultiPolygon", [[make_ring(20, 20, 30, 25)], [make_ring(60, 40, 70, 50)]]),
        TUMOUR_FEATURE,
        make_feature("Stroma", "LineString", [[45.5, 2.5], [45.5, 9.5]]),
        make_feature(None, "Polygon", [make_ring(0, 0, 3, 3)], "cell"),
    ]
    write_text_or_json(
        root / name, {"type": "FeatureCollection", "features": features} if as_collection else features
    )
    dataset = FolderDataset(root)
    assert dataset.classes == ["background", "Stroma", "Tumor"]
    tumour, stroma = [(2, 4, 4, 40, 40), (0, 8, 8, 12, 12)], [(1, 20, 20, 30, 25), (1, 60, 40, 70, 50)]
    np.testing.assert_array_equal(dataset[0][1], make_box_mask(*tumour, *stroma, (1, 45, 2, 46, 10)))


def test_qupath_handles_scribbles_and_unclassified_annotations(root):
    write_text_or_json(root / "a.geojson", UNCLASSIFIED_FEATURE)
    assert FolderDataset(root).classes == ["background", "foreground"]
    write_text_or_json(root / "a.geojson", [TUMOUR_FEATURE, UNCLASSIFIED_FEATURE])
    with pytest.raises(InputError, match=r"a\.geojson: 1 of its annotations have no class"):
        FolderDataset(root)
    write_text_or_json(root / "a.geojson", [TUMOUR_FEATURE, make_feature("Background", "Point", [50.5, 3.2])])
    dataset = FolderDataset(root, scribbles=True)
    assert dataset.classes == ["Background", "Tumor"]
    assert dataset[0][1][[3, 5, 0], [50, 5, 0]].tolist() == [0, 1, UNLABELLED]


@pytest.mark.parametrize(
    ("shape", "error_pattern"),
    [
        (("Polygon", [make_ring(100, 100, 120, 120)]), "larger copy"),
        (("Polygon", [make_ring(0, 0, 1e9, 5)]), "far outside"),
        (("Polygon", [make_ring(0, 0, np.nan, 5)]), "NaN"),
        (("Circle", [1, 2]), "not a known shape"),
    ],
)
def test_invalid_qupath_raises_input_error(root, shape, error_pattern):
    write_text_or_json(root / "a.geojson", [TUMOUR_FEATURE, make_feature("Tumor", *shape)])
    with pytest.raises(InputError, match=f"a.geojson.*{error_pattern}"):
        stack_labels(FolderDataset(root))


@pytest.mark.parametrize("seed", range(3))
def test_polygon_contains_exactly_the_pixel_centres_inside_it(root, seed, monkeypatch):
    monkeypatch.setattr(rasterization, "MAX_BATCH_CROSSINGS", 50)
    ring = np.random.default_rng(seed).uniform(-10, 75, (12, 2))
    write_text_or_json(root / "a.geojson", make_feature("Tumor", "Polygon", [ring.tolist()]))
    expected = points_in_poly(np.indices(IMAGE_SIZE)[::-1].reshape(2, -1).T + 0.5, ring)
    np.testing.assert_array_equal(FolderDataset(root)[0][1].flatten(), expected)


def test_qupath_reserved_classes_delimit_and_exclude_pixels(root):
    boxes = {"Region*": (10, 10, 30, 30), None: (20, 5, 60, 45), "Ignore*": (12, 12, 15, 15)}
    features = [make_feature(name, "Polygon", [make_ring(*box)]) for name, box in boxes.items()]
    write_text_or_json(root / "a.geojson", features)
    dataset = FolderDataset(root)
    assert dataset.classes == ["background", "foreground"]
    expected = make_box_mask(
        (UNLABELLED, 0, 0, 64, 48), (0, *boxes["Region*"]), (1, *boxes[None]), (UNLABELLED, *boxes["Ignore*"])
    )
    np.testing.assert_array_equal(dataset[0][1], expected)


@pytest.mark.parametrize(
    ("table", "expected_values", "expected_palette"),
    [
        ("name,value\nBackground,5\nTumor,40\nStroma,20", {"background": 5, "Tumor": 40, "Stroma": 20}, None),
        ("name,value\nTumor,0\nStroma,1", {"background": 2, "Tumor": 0, "Stroma": 1}, None),
        ("name,value\nglass,0\nTumor,7\nStroma,3", {"glass": 0, "Tumor": 7, "Stroma": 3}, None),
        (
            "name,r,g,b\nTumor,200,0,0\nStroma,0,150,0",
            {"background": 0, "Tumor": 1, "Stroma": 2},
            ((0, 0, 0), (200, 0, 0), (0, 150, 0)),
        ),
    ],
)
def test_class_table_gives_values_and_colours_to_named_shapes(root, table, expected_values, expected_palette):
    write_text_or_json(root / "a.geojson", [TUMOUR_FEATURE, make_feature("Stroma", "Point", [50, 3])])
    write_text_or_json(root / "classes.csv", table)
    dataset = FolderDataset(root)
    assert list(zip(dataset.classes, dataset.legend.values, strict=True)) == list(expected_values.items())
    assert dataset.legend.palette == expected_palette
    assert dataset[0][1][[0, 5, 3], [0, 5, 50]].tolist() == [0, 1, 2]


def test_labelme_circle_far_larger_than_image_is_rejected(root):
    circle = {"label": "a", "shape_type": "circle", "points": [[5, 5], [1e7, 5]]}
    write_text_or_json(root / "a.json", {"shapes": [circle]})
    with pytest.raises(InputError, match=r"a\.json.*far outside its image of 64×48"):
        stack_labels(FolderDataset(root))


YOLO_SQUARE_LINE = "2 0.25 0.25 0.75 0.25 0.75 0.75 0.25 0.75"


@pytest.mark.parametrize(
    ("image_template", "label_template"),
    [
        ("images/{}/{}.png", "labels/{}/{}.txt"),
        ("{}/images/{}.png", "{}/labels/{}.txt"),
        ("{}/{}.png", "{}/{}.txt"),
    ],
)
@pytest.mark.parametrize("names", ["[cat, unused, dog]", "{0: cat, 2: dog}"])
def test_yolo_layouts_load_classes_and_splits(tmp_path, image_template, label_template, names):
    for split_and_stem in ("train", "a"), ("train", "bare"), ("val", "a"):
        save_image(IMAGES[0], tmp_path / image_template.format(*split_and_stem))
    write_text_or_json(
        tmp_path / label_template.format("train", "a"), f"0 0.5 0.5 0.125 0.25\r\n{YOLO_SQUARE_LINE}\r\n"
    )
    write_text_or_json(tmp_path / label_template.format("val", "a"), "")
    write_text_or_json(tmp_path / "data.yaml", f"names: {names}")
    splits = folder.load(tmp_path)
    assert splits.train.classes == ["background", "cat", "dog"]
    assert splits.legend.values == (0, 1, 3)
    np.testing.assert_array_equal(
        stack_labels(splits.train), [make_box_mask((2, 16, 12, 48, 36), (1, 28, 18, 36, 30))]
    )
    assert not stack_labels(splits.val).any()
    assert "train/bare" in splits.notes[0]
    write_text_or_json(
        tmp_path / "train.txt",
        "\n".join(f"data/{image_template}".format("train", stem) for stem in ("a", "bare")),
    )
    assert folder.load(tmp_path).train.stems == ["train/a"]


@pytest.mark.parametrize(
    ("line", "error_pattern"),
    [
        ("0 0.5 0.5 0.1 0.1", "boxes"),
        (f"{YOLO_SQUARE_LINE} 0.9", "pairs of x and y"),
        ("0 10 10 20 10 20 20", "from 0 to 1"),
        (f"1{YOLO_SQUARE_LINE}", "class 12, which has no name"),
    ],
)
def test_invalid_yolo_raises_input_error(root, line, error_pattern):
    write_text_or_json(root / "labels/a.txt", line)
    write_text_or_json(root / "labels/classes.txt", "cat\nbird\ndog")
    with pytest.raises(InputError, match=rf"a\.txt.*{error_pattern}"):
        FolderDataset(root)


def make_coco_document(name, *annotations):
    return {
        "images": [{"id": 1, "file_name": name}],
        "categories": [{"id": 1, "name": "cat"}],
        "annotations": [{"image_id": 1, "category_id": 1} | annotation for annotation in annotations],
    }


POLYGON_ANNOTATION = {"segmentation": [np.ravel(make_ring(2, 2, 9, 9)).tolist()]}


def test_cvat_boxes_require_at_least_one_segmentation(root):
    rotated_box = {"segmentation": [], "bbox": [20, 20, 20, 10], "attributes": {"rotation": 90}}
    write_text_or_json(root / "a.json", make_coco_document("a.png", POLYGON_ANNOTATION, rotated_box))
    np.testing.assert_array_equal(
        FolderDataset(root)[0][1], make_box_mask((1, 2, 2, 9, 9), (1, 25, 15, 35, 35))
    )
    write_text_or_json(root / "a.json", make_coco_document("a.png", rotated_box))
    with pytest.raises(InputError, match="not boxes"):
        FolderDataset(root)


def test_cvat_subsets_may_share_filenames(tmp_path):
    for subset, annotations in {"Train": [POLYGON_ANNOTATION], "Test": []}.items():
        save_image(IMAGES[0], tmp_path / f"images/{subset}/frame.png")
        write_text_or_json(
            tmp_path / f"annotations/instances_{subset}.json", make_coco_document("frame.png", *annotations)
        )
    splits = folder.load(tmp_path)
    assert (splits.train.stems, splits.test.stems) == (["Train/frame"], ["Test/frame"])
    assert stack_labels(splits.train).any()
    assert not stack_labels(splits.test).any()


def test_label_studio_upload_prefix_is_ignored_in_matching(root):
    write_text_or_json(
        root / "result.json", make_coco_document("../media/upload/3/0a1b2c3d-a.png", POLYGON_ANNOTATION)
    )
    assert FolderDataset(root).stems == ["a"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("project-1.json", [{"annotations": [{"result": [{"original_width": 64}]}]}], "Label Studio.*COCO"),
        ("masks/task-1-annotation-1-by-1-tag-cat-0.png", "", "Label Studio.*COCO"),
        ("annotations.xml", "<annotations><version>1.1</version></annotations>", "CVAT.*COCO 1.0"),
        ("MyProject.ilp", "", "ilastik.*scribbles/"),
        ("images/a_seg.npy", "", "Cellpose.*PNG"),
    ],
)
def test_unsupported_export_error_names_supported_format(root, name, content, message):
    write_text_or_json(root / name, content)
    with pytest.raises(InputError, match=f"{name}: is .*{message}"):
        FolderDataset(root)


def test_yolo_names_stay_strings_and_yaml_error_is_one_line(root):
    write_text_or_json(root / "labels/a.txt", f"{YOLO_SQUARE_LINE}\n0{YOLO_SQUARE_LINE[1:]}")
    write_text_or_json(root / "data.yaml", "names: [no, yes, 01]")
    assert FolderDataset(root).classes == ["background", "no", "01"]
    write_text_or_json(root / "data.yaml", "names:\n\t0: cat")
    with pytest.raises(InputError, match=r"^.*data\.yaml: cannot be read.*line 2.*$"):
        FolderDataset(root)
