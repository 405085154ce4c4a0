"""A synthetic test volume, and writers for each supported stack format."""

import nibabel
import numpy as np
import tifffile
import zarr

from tests.scenes import CLASS_COLOURS, make_scene

DEPTH = 6
AFFINE = np.array([[0, -0.5, 0, 30], [0.5, 0, 0, -20], [0, 0, 2.0, 7], [0, 0, 0, 1]])


def make_volume(seed):
    """Return a D×H×W×3 uint8 volume and its mask: a scene's boxes in all but the first and last slices."""
    mask = np.repeat(make_scene(seed)[1][None], DEPTH, 0)
    mask[[0, -1]] = 0
    noise = np.random.default_rng(seed).normal(0, 18, (*mask.shape, 3))
    return (CLASS_COLOURS[mask] + noise).clip(0, 255).astype(np.uint8), mask


def save_imagej(values, path, axes="ZYX", **metadata):
    path.parent.mkdir(parents=True, exist_ok=True)
    imagej_metadata = {"axes": axes, "unit": "um", "spacing": 2.0} | metadata
    tifffile.imwrite(path, values, imagej=True, resolution=(2, 2), metadata=imagej_metadata)
    return path


def save_ome(values, path, axes="ZYX"):
    path.parent.mkdir(parents=True, exist_ok=True)
    sizes = {"PhysicalSizeX": 0.5, "PhysicalSizeY": 0.5, "PhysicalSizeZ": 2000, "PhysicalSizeZUnit": "nm"}
    photometric = "rgb" if axes.endswith("S") else "minisblack"
    tifffile.imwrite(path, values, ome=True, photometric=photometric, metadata={"axes": axes} | sizes)
    return path


def save_plain_tiff(values, path):
    """Save `values` as a TIFF without axis names, as napari saves a labels layer."""
    path.parent.mkdir(parents=True, exist_ok=True)
    tifffile.imwrite(path, values, photometric="minisblack")
    return path


def save_ome_zarr(values, path, axes="zyx", version=3):
    group = zarr.open_group(path, mode="w", zarr_format=version)
    group.create_array("s0", data=np.ascontiguousarray(values))
    axis_metadata = [{"name": name} | ({"unit": "micrometer"} if name in "zyx" else {}) for name in axes]
    scale = [{"z": 2, "y": 0.5, "x": 0.5}.get(name, 1) for name in axes]
    level = {"path": "s0", "coordinateTransformations": [{"type": "scale", "scale": scale}]}
    ome = {"multiscales": [{"axes": axis_metadata, "datasets": [level]}]}
    group.attrs.update(ome if version == 2 else {"ome": ome | {"version": "0.5"}})
    return path


def make_nifti(values, affine=AFFINE):
    """Return a NIfTI image of D×H×W `values`, which may have trailing time and channel axes."""
    return nibabel.Nifti1Image(np.swapaxes(values, 0, 2), affine)


def save_nifti(values, path, affine=AFFINE):
    path.parent.mkdir(parents=True, exist_ok=True)
    make_nifti(values, affine).to_filename(path)
    return path
