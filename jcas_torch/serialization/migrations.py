"""Migrations of a checkpoint's header and tensors from each format version to the next."""

from typing import Any

import torch
from torch import Tensor

RENAMED_PREFIXES_V2 = {
    "unary.vocabulary.": "extractors.words.",
    "unary.stride": "extractors.words.stride",
    "unary.scene": "extractors.words.typical",
    "unary.probe.features.": "extractors.patches.codebook.",
    "unary.probe.beliefs.": "unary.describer.beliefs.",
    "unary.probe.": "unary.describer.start.",
    "unary.codebook.": "extractors.sift_words.codebook.",
}
"""Maps tensor name prefixes of format 1 to those of format 2. The first matching prefix applies."""

FORMAT_3_RESAMPLING = {"map_units": True, "sharpen": False}
"""The `ReferenceMetadata` fields that a header up to format 3 lacks, with which it predicts as it did."""


def _migrate_format_1(header: dict[str, Any], tensors: dict[str, Tensor]) -> None:
    unary_settings = header["settings"]["unary"]
    if unary_settings["kind"] == "boost":
        unary_settings["booster"]["backend"] = "auto"
    if unary_settings.get("backbone"):
        tensors["extractors.patches.area"] = tensors["unary.scene"].prod() * tensors["unary.stride"] ** 2
        tensors["extractors.patches.fingerprint"] = torch.tensor(0)
    for old_prefix, new_prefix in RENAMED_PREFIXES_V2.items():
        for name in [name for name in tensors if name.startswith(old_prefix)]:
            tensors[new_prefix + name.removeprefix(old_prefix)] = tensors.pop(name)
    # In format 1, the field's second intensity scaling was the identity, so its range is empty.
    for name in "low", "high":
        tensors[f"field.builder.intensity.{name}"] = torch.empty(0)
    # Format 1 has no appearance statistics of the training images, so novelty scores are unavailable.
    tensors["novelty.known"], tensors["novelty.limit"] = torch.empty(0, 0), torch.tensor(1.0)


def _migrate_format_2(header: dict[str, Any], tensors: dict[str, Tensor]) -> None:
    # In format 2, all classes have the same boundary cost, and the label costs include the area penalties.
    header["settings"]["field"]["by_width"] = False
    tensors["field.builder.prices"] = torch.empty(0)
    strengths = tensors["field.model.strengths"]
    tensors["field.model.strengths"] = torch.cat([strengths, strengths[2:3]])


def _migrate_format_3(header: dict[str, Any], tensors: dict[str, Tensor]) -> None:
    """Keep the predictions unchanged. Modules add their own new tensors, so that a `state_dict` loads too."""
    if backbone := header["settings"]["unary"].get("backbone"):
        backbone["stages"] = 1
    header.setdefault("standard", {}).update(FORMAT_3_RESAMPLING)


MIGRATIONS = {1: _migrate_format_1, 2: _migrate_format_2, 3: _migrate_format_3}
"""Migrations by source format version. Each modifies `header` and `tensors` in place."""
