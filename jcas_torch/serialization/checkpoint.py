"""The checkpoint format: a safetensors file whose metadata holds all non-tensor state as JSON."""

import hashlib
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from jcas_torch.errors import InputError, summarize_error
from jcas_torch.serialization.migrations import MIGRATIONS
from jcas_torch.utils.filesystem import write_file_atomically

FORMAT_VERSION = 4
METADATA_KEY = "jcas_torch"


def write_checkpoint(path: Path, header: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> None:
    tensors = {
        name: tensor.detach().cpu().clone(memory_format=torch.contiguous_format)
        for name, tensor in tensors.items()
    }
    # Use a single metadata key, because safetensors writes multiple keys in nondeterministic order.
    header_json = json.dumps(
        {"format": FORMAT_VERSION, "sha256": _compute_checksum(header, tensors), **header}
    )
    write_file_atomically(path, safetensors.torch.save(tensors, {METADATA_KEY: header_json}))


def read_checkpoint(path: Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Return the header and tensors of the checkpoint at `path`, migrated to `FORMAT_VERSION`.

    Both are plain data: no code from the file is executed.
    """
    if not os.path.isfile(path):  # noqa: PTH113, since Path.is_file raises on a permission error
        hint = "; name the model.safetensors in it" if os.path.isdir(path) else ""  # noqa: PTH112
        raise InputError(f"{path}: no such model file{hint}")
    try:
        with safe_open(path, "pt") as file:
            header = json.loads(file.metadata()[METADATA_KEY])
            if (version := header.pop("format")) not in (*MIGRATIONS, FORMAT_VERSION):
                raise InputError(
                    f"{path}: has format {version!r}, and this release reads up to {FORMAT_VERSION}; "
                    "upgrade jcas-torch"
                )
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
        if header.pop("sha256") != _compute_checksum(header, tensors):
            raise InputError(f"{path}: is damaged: its content does not match its checksum")
        for source_version in range(version, FORMAT_VERSION):
            MIGRATIONS[source_version](header, tensors)
    except InputError:
        raise
    except (
        SafetensorError,
        OSError,
        LookupError,
        TypeError,
        AttributeError,
        ValueError,
        RuntimeError,
    ) as error:
        raise InputError(
            f"{path}: is damaged, or is not a jcas-torch model ({summarize_error(error)})"
        ) from error
    return header, tensors


def _compute_checksum(header: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> str:
    """Return the SHA-256 of `header` and `tensors`. safetensors validates the layout, but not the data."""
    names = sorted(tensors)
    layout = [(name, str(tensors[name].dtype), tensors[name].shape) for name in names]
    digest = hashlib.sha256(json.dumps([header, layout]).encode())
    for name in names:
        if tensors[name].numel():
            digest.update(tensors[name].flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()
