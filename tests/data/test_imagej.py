"""ImageJ's regions of interest: their geometry and their class names."""

import zipfile

import numpy as np
import pytest
from roifile import ROI_OPTIONS, ROI_SUBTYPE, ROI_TYPE, ImagejRoi, roiwrite

from jcas_torch import FolderDataset, InputError
from jcas_torch.io.limits import SizeLimits, use_limits
from tests.data.builders import IMAGE_SIZE, IMAGES, make_box_mask, make_ring, save_image

Y, X = np.indices(IMAGE_SIZE) + 0.5


@pytest.fixture
def root(tmp_path):
    save_image(IMAGES[0], tmp_path / "images/a.png")
    return tmp_path


def make_roi(left, top, right, bottom, name="0001-0002", roitype=ROI_TYPE.RECT, **fields):
    return ImagejRoi(roitype=roitype, left=left, top=top, right=right, bottom=bottom, name=name, **fields)


def test_imagej_rasterizes_each_roi_type(root):
    path = [
        value
        for corners in (make_ring(30, 2, 44, 16), make_ring(34, 6, 38, 9))
        for value in _encode_path_segments(corners)
    ]
    roi_with_hole = make_roi(
        30, 2, 44, 16, "0004", shape_roi_size=len(path), multi_coordinates=np.float32(path)
    )
    polygon = ImagejRoi.frompoints(make_ring(50, 5, 60, 9), name="0003-0007-0055-1")
    oval, text_overlay = (
        make_roi(10, 20, 50, 44, "0005", ROI_TYPE.OVAL),
        make_roi(0, 0, 64, 48, "6", subtype=ROI_SUBTYPE.TEXT),
    )
    roiwrite(root / "a_RoiSet.zip", [make_roi(2, 3, 12, 9), polygon, roi_with_hole, oval, text_overlay])
    with zipfile.ZipFile(root / "a_RoiSet.zip", "a") as archive:
        archive.writestr("__MACOSX/._0004.roi", "resource fork")
    dataset = FolderDataset(root)
    expected = make_box_mask((1, 2, 3, 12, 9), (1, 50, 5, 60, 9), (1, 30, 2, 44, 16), (0, 34, 6, 38, 9))
    assert dataset.classes == ["background", "foreground"]
    np.testing.assert_array_equal(dataset[0][1][:20], expected[:20])
    assert dataset[0][1][20:].sum() == pytest.approx(np.pi * 20 * 12, rel=0.02)


def _encode_path_segments(corners):
    """Encode `corners` as the segments of a closed Java `PathIterator` path."""
    return [0, *corners[0], *(value for corner in corners[1:-1] for value in (1, *corner)), 4]


@pytest.mark.parametrize(
    ("fields", "options", "expected_classes"),
    [
        ([{"name": "pore"}, {"name": "pore-1"}, {"name": "crack"}], {}, ["crack", "pore"]),
        ([{"name": "1", "group": 2}, {"name": "2", "group": 1}], {}, ["group 1", "group 2"]),
        ([{"name": "cell1"}, {"name": "cell2"}], {"merge": True}, ["foreground"]),
        ([{"name": "grade1"}, {"name": "grade2"}], {"merge": False}, ["grade1", "grade2"]),
    ],
)
def test_imagej_classes_come_from_groups_and_names(root, fields, options, expected_classes):
    roiwrite(
        root / "a.zip",
        [
            make_roi(9 * index, 0, 9 * index + 5, 5, version=228, **roi_fields)
            for index, roi_fields in enumerate(fields)
        ],
    )
    assert FolderDataset(root, **options).classes == ["background", *expected_classes]
    if options:
        with pytest.raises(InputError, match=r"objects or classes.*dataset\.merge"):
            FolderDataset(root)


def test_single_roi_file_loads_unless_corrupt_or_oversized(root):
    make_roi(2, 3, 12, 9, "a").tofile(root / "a.roi")
    assert FolderDataset(root).classes == ["background", "foreground"]
    (root / "a.roi").write_bytes(b"Iout")
    with pytest.raises(InputError, match=r"a\.roi: cannot be read"):
        FolderDataset(root)
    with use_limits(SizeLimits(max_roi_bytes=3)), pytest.raises(InputError, match="over the limit"):
        FolderDataset(root)


def rasterize_roi(root, roi):
    roi.tofile(root / "a.roi")
    return FolderDataset(root)[0][1].numpy() == 1


def make_spline_roi(knots):
    roi = ImagejRoi.frompoints(knots)
    roi.roitype, roi.options = ROI_TYPE.POLYGON, roi.options | ROI_OPTIONS.SPLINE_FIT
    return roi


def test_spline_through_knots_on_circle_fills_that_circle(root):
    angles, radii = np.arange(8) * np.pi / 4, np.hypot(X - 30, Y - 24)
    mask = rasterize_roi(root, make_spline_roi(np.c_[30 + 20 * np.cos(angles), 24 + 20 * np.sin(angles)]))
    assert (np.abs(radii - 20)[mask != (radii < 20)] < 0.1).all()


def test_spline_with_uneven_knots_has_the_area_that_imagej_measures(root):
    assert rasterize_roi(root, make_spline_roi([[46, 39], [23, 19], [47, 15], [45, 38]])).sum() == 437


@pytest.mark.parametrize(("diameter", "radii"), [(20, (10, 10)), (40, (20, 15))])
def test_rounded_rectangle_has_elliptical_corners(root, diameter, radii):
    mask = rasterize_roi(root, make_roi(5, 10, 55, 40, rounded_rect_arc_size=diameter))
    x, y = (np.abs(X - 30) - 25) / radii[0] + 1, (np.abs(Y - 25) - 15) / radii[1] + 1
    np.testing.assert_array_equal(mask, np.hypot(x.clip(min=0), y.clip(min=0)) < 1)


@pytest.mark.parametrize("curve", [[2, 30, -20, 50, 44], [3, 70 / 3, 4 / 3, 110 / 3, 4 / 3, 50, 44]])
def test_composite_roi_follows_bezier_segments(root, curve):
    path = np.float32([0, 10, 44, *curve, 4])
    mask = rasterize_roi(root, make_roi(10, 12, 50, 44, shape_roi_size=len(path), multi_coordinates=path))
    np.testing.assert_array_equal(mask, (Y > 12 + 0.08 * (X - 30) ** 2) & (Y < 44))


def test_points_are_rounded_to_nearest_pixel(root):
    roi = ImagejRoi.frompoints([[10.6, 5.4], [20.4, 30.6], [40.0, 40.0]])
    roi.roitype = ROI_TYPE.POINT
    assert np.argwhere(rasterize_roi(root, roi)).tolist() == [[5, 11], [31, 20], [40, 40]]


@pytest.mark.parametrize(
    "name",
    [
        *("001_002", "0003-0012-0345-1", "F00-C7", "ID1204", "Track-0001:Frame-0002", "ROI 3", "r001"),
        *("3f2b8c1e-9a4d-11ee-b9d1-024212000212", "PathAnnotationObject", "a.png-1"),
    ],
)
def test_generated_name_is_not_a_class(root, name):
    roiwrite(root / "a.zip", [make_roi(0, 0, 5, 5, name), make_roi(9, 9, 15, 15)])
    assert FolderDataset(root).classes == ["background", "foreground"]


def test_unnamed_rois_take_the_only_listed_class(root):
    (root / "classes.txt").write_text("background\nnucleus")
    assert rasterize_roi(root, make_roi(0, 0, 5, 5)).sum() == 25
    assert FolderDataset(root).classes == ["background", "nucleus"]
