import numpy as np
import pytest
from napari.layers import Image

from jcas_torch.io.registry import read_header
from jcas_torch.napari_plugin.layer_geometry import LayerTransform, get_calibration
from jcas_torch.napari_plugin.scribble_store import add_image, read_image_array, read_slice_step

VOLUME = np.random.default_rng(0).integers(0, 4096, (2, 5, 20, 24))


def save_layer(root, pixels, axes, **options):
    layer = Image(pixels, rgb=axes.endswith("S"), **options)
    return add_image(root, "cells", pixels, axes, get_calibration(layer, axes))


@pytest.mark.parametrize(
    ("axes", "options", "pixel_size", "slice_step"),
    [
        ("ZYX", {"scale": (2, 0.5, 0.5), "units": "um"}, (0.5, 0.5), 4),
        ("ZYX", {"scale": (0.3, 50, 100), "units": ("um", "nm", "nm")}, (0.05, 0.1), 3),
        ("ZYX", {"scale": (2, -0.5, 0.5)}, None, 4),
        ("ZCYX", {"scale": (2, 1, 1, 1), "units": ("um", "pixel", "um", "um")}, (1, 1), 2),
        ("CZYX", {"scale": (1, 6, 2, 2)}, None, 3),
        ("TYX", {"scale": (30, 2, 2), "units": ("s", "mm", "mm")}, (2000, 2000), None),
        ("YX", {"scale": (0.25, 0.25), "units": "um"}, (0.25, 0.25), None),
    ],
)
def test_saved_layer_keeps_scale_and_units(tmp_path, axes, options, pixel_size, slice_step):
    pixels = VOLUME[(0,) * (4 - len(axes))]
    path = save_layer(tmp_path, pixels, axes, **options)
    assert read_header(path).pixel_size == pytest.approx(pixel_size)
    assert read_slice_step(path) == pytest.approx(slice_step)
    assert read_image_array(path).sum() == pixels.sum()


def test_layer_is_saved_again_only_if_its_scale_changes(tmp_path):
    pixels = np.moveaxis(VOLUME[:, :3], 1, -1).astype(np.uint8)
    paths = [save_layer(tmp_path, pixels, "ZYXS", scale=(step, 1, 1), units="um") for step in (2, 3, 2)]
    assert [path.name for path in paths] == ["cells.tif", "cells-2.tif", "cells.tif"]
    assert LayerTransform.from_file(paths[1]).scale == (3, 1, 1)
