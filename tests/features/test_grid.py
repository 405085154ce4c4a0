import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from jcas_torch import UNLABELLED
from jcas_torch.features.grid import CellGrid, MaskStatistics
from jcas_torch.geometry import Window

image_lengths, strides = st.integers(1, 30), st.integers(1, 9)


@given(image_lengths, image_lengths, strides)
def test_grid_shapes_are_consistent_for_any_image_size(height, width, stride):
    grid = CellGrid(stride)
    row_count, column_count = grid.get_shape(height, width)
    assert grid.resample_images(torch.zeros(1, 2, height, width)).shape == (
        1,
        2,
        row_count * grid.cell_size,
        column_count * grid.cell_size,
    )
    assert grid.downsample_labels(torch.zeros(height, width).long()).shape == (row_count, column_count)
    assert grid.sample_maps(
        torch.zeros(2, 3, 4), (height, width), Window.from_size((row_count, column_count))
    ).shape == (
        2,
        row_count,
        column_count,
    )
    assert grid.upsample_scores(torch.zeros(2, row_count, column_count), (height, width)).shape == (
        2,
        height,
        width,
    )


@given(st.integers(0, 19), st.integers(0, 19), strides)
def test_single_labelled_pixel_labels_its_cell(y, x, stride):
    mask = torch.full((20, 20), UNLABELLED)
    mask[y, x] = 3
    assert (CellGrid(stride).downsample_labels(mask) == 3).nonzero().tolist() == [[y // stride, x // stride]]


@pytest.mark.parametrize("stride", [2, 3, 4])
def test_labels_and_maps_are_centred_on_their_cells(stride):
    ramp, grid = torch.arange(48).expand(48, 48), CellGrid(stride)
    assert (
        grid.downsample_labels(ramp).float().mean() == grid.downsample_labels(ramp.T).float().mean() == 23.5
    )
    centres = grid.sample_maps(ramp[None].float(), (48, 48), Window.from_size(grid.get_shape(48, 48)))
    torch.testing.assert_close(
        grid.upsample_scores(centres, (48, 48))[0, :, 4:-4], ramp[:, 4:-4].float(), atol=1e-4, rtol=0
    )


def test_stride_resolves_thin_classes_for_any_image_count():
    blob, crack, scribbles = torch.zeros(3, 400, 500).long()
    blob[100:300, 100:300], crack[200:202] = 1, 1
    scribbles.fill_(UNLABELLED)[[100, 300]] = torch.tensor([[0], [1]])
    assert [
        CellGrid.from_mask_statistics(MaskStatistics([mask])).stride for mask in (blob, crack, scribbles)
    ] == [5, 1, 2]
    assert [
        CellGrid.from_mask_statistics(MaskStatistics([crack] * image_count)).stride
        for image_count in (25, 26, 250)
    ] == [1, 2, 2]
    coarse_strides = [
        CellGrid.from_mask_statistics(MaskStatistics([mask]), detailed=False).stride
        for mask in (blob, crack, scribbles)
    ]
    assert coarse_strides == [5, 2, 5]


def test_class_width_is_twice_area_over_boundary_with_other_classes():
    mask = torch.zeros(12, 30, dtype=torch.long)
    mask[4:7], mask[10:] = 2, UNLABELLED
    assert MaskStatistics([mask]).class_widths[:3].tolist() == [7, 0, 3]


@pytest.mark.parametrize("stride", [1, 2, 3, 4, 11])
@pytest.mark.parametrize("shape", [(1, 1), (5, 7)])
def test_upsampled_scores_match_bilinear_interpolation(stride, shape, generator):
    scores = torch.randn(3, *shape, generator=generator)
    height, width = (stride * cell_count - stride // 3 for cell_count in shape)
    expected = torch.nn.functional.interpolate(scores[None], scale_factor=stride, mode="bilinear")[0]
    actual = CellGrid(stride).upsample_scores(scores, (height, width))
    torch.testing.assert_close(actual, expected[:, :height, :width])
