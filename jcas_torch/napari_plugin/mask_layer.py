"""The napari reader and writer of a mask in an output directory of infer.py, as a labels layer.

Modules that import torch, which takes seconds, are imported only for such a mask.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from jcas_torch.errors import InputError
from jcas_torch.utils.filesystem import replace_file_atomically

if TYPE_CHECKING:
    from jcas_torch.data.results.reader import StoredResult

LayerData = tuple[Any, dict[str, Any], str]


def get_reader(path: str | list[str]) -> Callable[[object], list[LayerData]] | None:
    """Return the reader of `path` if it is a mask in an output directory, and otherwise None."""
    result = None if isinstance(path, list) else _find_result(Path(path).resolve())
    return partial(_read_layers, result) if result else None


def write_mask(path: str, values: Any, _attributes: dict[str, Any]) -> list[str]:
    """Save a labels layer over a PNG mask, which napari's own writer cannot. Return the written paths."""
    if not (result := _find_result(Path(path).resolve())):
        return []
    from jcas_torch.io.registry import MaskWriter

    legend = result.record.mask_legend or result.legend
    shape, valid_values = result.open_labels().shape, [0, legend.nodata, *legend.values]
    if values.shape != shape or not np.isin(values, valid_values).all():
        raise InputError(f"{path}: expected labels of shape {shape}, with the class values {legend.values}")
    with replace_file_atomically(result.mask_path) as temporary_path:
        MaskWriter().write_mask(temporary_path, np.asarray(values, legend.value_table.dtype), legend)
    return [path]


def _find_result(mask_path: Path) -> "StoredResult | None":
    for directory in mask_path.parents:
        if directory.name == "masks":
            from jcas_torch.data.results.reader import read_results

            with suppress(InputError):
                for result in read_results(directory.parent).results:
                    if result.mask_path == mask_path:
                        return result
    return None


def _read_layers(result: "StoredResult", _path: object) -> list[LayerData]:
    """Return a layer with the file's axes and values, so that a correction can be saved over the file."""
    from jcas_torch.io.registry import open_file
    from jcas_torch.napari_plugin.layers import make_class_colormap
    from jcas_torch.napari_plugin.scribble_store import check_fits_in_memory

    check_fits_in_memory(result.mask_path)
    legend = result.record.mask_legend or result.legend
    values = legend.value_table[replace(result, legend=legend).open_labels()[...]]
    with open_file(result.mask_path) as file:
        values = file.restore_axis_order(values) if file.header.stack else values
    options = {
        "name": f"{Path(result.image_name).name} mask",
        "opacity": 0.5,
        "colormap": make_class_colormap(dict(zip(legend.values, legend.colours, strict=True))),
        "features": {"index": legend.values, "class": legend.names},
    }
    return [(values, options, "labels")]
