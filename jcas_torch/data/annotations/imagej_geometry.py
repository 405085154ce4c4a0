"""The outline of an ImageJ ROI. A file stores the parameters of curves, which are flattened here."""

import math

import numpy as np
from roifile import ROI_OPTIONS, ROI_TYPE, ImagejRoi
from scipy.interpolate import BPoly, CubicSpline

from jcas_torch.data.annotations.rasterization import Outline, parse_points

LINE_ROI_TYPES = (ROI_TYPE.LINE, ROI_TYPE.FREELINE, ROI_TYPE.POLYLINE, ROI_TYPE.ANGLE)

MOVE_TO, CLOSE_PATH = 0, 4
"""Segment types of Java's `PathIterator`. The types 1 to 3 are Bézier curves of that degree."""

MAX_CURVE_POINTS = 128
"""The maximum number of points on a quarter ellipse, or on one segment of a spline or a path."""

MIN_KNOT_INTERVAL = 1e-3
"""The spline parameter's increment between coincident knots."""


def convert_roi_to_outline(name: str, roi: ImagejRoi) -> Outline:
    if roi.multi_coordinates is not None:
        return Outline(name, _flatten_path(roi.multi_coordinates))
    if roi.roitype in (ROI_TYPE.RECT, ROI_TYPE.OVAL):
        integer_bounds = roi.left, roi.top, roi.right - roi.left, roi.bottom - roi.top
        corner, extent = parse_points(
            (roi.xd, roi.yd, roi.widthd, roi.heightd) if roi.subpixelrect else integer_bounds
        )
        diameters = extent if roi.roitype == ROI_TYPE.OVAL else extent.clip(max=roi.rounded_rect_arc_size)
        return Outline(name, [corner + _make_rounded_rectangle(extent, diameters / 2)])
    points, is_line = parse_points(roi.coordinates()), roi.roitype in LINE_ROI_TYPES
    # In points and lines, integer coordinates are pixel centres. In areas they are pixel corners.
    if roi.roitype == ROI_TYPE.POINT:
        return Outline(name, list(points[:, None] + 0.5), stroke_width=1)
    if roi.options & ROI_OPTIONS.SPLINE_FIT and len(points) > 2:
        points = _interpolate_spline(points, is_closed=not is_line)
    if is_line:
        stroke_width = max(1, round(roi.float_stroke_width or roi.stroke_width))
        return Outline(name, [points + 0.5], stroke_width)
    return Outline(name, [points])


def _count_curve_points(length_pixels: float) -> int:
    """Return the point count that approximates a curve of up to 90° to about 0.01 pixels."""
    return min(MAX_CURVE_POINTS, 1 + math.ceil(4 * math.sqrt(abs(length_pixels))))


def _make_rounded_rectangle(extent: np.ndarray, radii: np.ndarray) -> np.ndarray:
    """Return the outline from (0, 0) to `extent` whose corners are quarter ellipses with (x, y) `radii`."""
    quarter_angles = np.linspace(0, np.pi / 2, _count_curve_points(2 * radii.max()))
    angles = quarter_angles + np.pi / 2 * np.arange(4)[:, None]
    centres = radii + (extent - 2 * radii) * np.array([(1, 1), (0, 1), (0, 0), (1, 0)])
    return (centres[:, None] + radii * np.stack([np.cos(angles), np.sin(angles)], -1)).reshape(-1, 2)


def _interpolate_spline(knots: np.ndarray, is_closed: bool) -> np.ndarray:
    """Return points on ImageJ's cubic spline, whose parameter grows by the square root of each chord."""
    knots = np.vstack([knots, knots[:1]]) if is_closed else knots
    chord_lengths = np.linalg.norm(np.diff(knots, axis=0), axis=1)
    parameters = np.r_[0, np.sqrt(chord_lengths).clip(min=MIN_KNOT_INTERVAL).cumsum()]
    spline = CubicSpline(parameters, knots, bc_type="periodic" if is_closed else "natural")
    point_count = len(chord_lengths) * _count_curve_points(chord_lengths.mean())
    return spline(np.linspace(0, parameters[-1], point_count))


def _flatten_path(segments: np.ndarray) -> list[np.ndarray]:
    """Return the rings of a composite ROI. In `segments`, each segment type precedes its (x, y) points."""
    rings, index, values = list[list[float]](), 0, segments.tolist()
    while index < len(values):
        segment_type, index = int(values[index]), index + 1
        if not MOVE_TO <= segment_type <= CLOSE_PATH or (segment_type != MOVE_TO and not rings):
            raise ValueError(f"a composite ROI has an invalid path segment of type {segment_type}")
        if segment_type == CLOSE_PATH:
            continue
        coordinates = values[index : index + 2 * max(1, segment_type)]
        index += len(coordinates)
        if segment_type == MOVE_TO:
            rings.append([])
        elif segment_type > 1:
            control_points = parse_points(rings[-1][-2:] + coordinates)
            point_count = _count_curve_points(np.abs(np.diff(control_points, axis=0)).sum())
            curve = BPoly(control_points[:, None], [0, 1])
            coordinates = curve(np.linspace(0, 1, point_count)).ravel().tolist()
        rings[-1] += coordinates
    return list(map(parse_points, rings))
