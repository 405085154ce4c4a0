"""The settings of a complete model, and the presets in conf/model."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml
from pydantic import Field, PositiveInt

from jcas_torch.errors import InputError
from jcas_torch.field.settings import FieldSettings
from jcas_torch.geometry import Tiling
from jcas_torch.runtime.memory import RESERVED_MEMORY_GIB
from jcas_torch.settings import Settings
from jcas_torch.unary.registry import AnyUnarySettings
from jcas_torch.unary.stypboost.classifier import BoostedSettings

CONFIG_DIRECTORY = Path(__file__).parent / "conf"

LIVE_PRESETS = "hybrid", "dino"
"""The presets that have a pixel classifier, and therefore support interactive painting."""


class ModelSettings(Settings):
    unary: AnyUnarySettings = BoostedSettings()
    field: FieldSettings = FieldSettings()
    memory: float = Field(default=8, gt=RESERVED_MEMORY_GIB)
    """The memory limit of training, in GiB. If the images need more, each image is subsampled."""
    shrink: PositiveInt | None = None
    """The downsampling factor. By default it is chosen from the image size and the thinnest class."""
    resample: bool = True
    """Whether images with a different pixel size are resampled to that of the training images."""
    match_channels: bool = True
    """Whether channels that the files name are matched by name. If false, they are matched by index."""
    relative: bool | None = None
    """Whether each image's tone is corrected. By default it is, unless absolute values carry the class."""
    tile: int = Field(default=Tiling.tile_size, ge=32)
    """The tile size for large images, in pixels after downsampling."""

    def copy_with_overrides(self, overrides: Mapping[str, Any]) -> "ModelSettings":
        """Return a copy with nested `overrides` applied, such as `{"unary": {"stride": 2}}`."""
        return self.from_mapping(_merge_settings(self.model_dump(), overrides))


def load_config_group(group: str) -> dict[str, dict[str, Any]]:
    """Return the content of each YAML file in the config `group`, by file stem."""
    return {
        path.stem: yaml.safe_load(path.read_bytes())
        for path in sorted((CONFIG_DIRECTORY / group).glob("*.yaml"))
    }


def load_preset(name: str) -> ModelSettings:
    presets = load_config_group("model")
    if name not in presets:
        raise InputError(f"preset: there are {', '.join(presets)}, but no {name!r}")
    return ModelSettings().copy_with_overrides(presets[name])


def _merge_settings(base: Any, override: Any) -> Any:
    """Merge `override` into `base` recursively. A mapping with a different `kind` replaces `base`."""
    if not (isinstance(base, dict) and isinstance(override, Mapping)):
        return override
    if "kind" in override and override["kind"] != base.get("kind"):
        return override
    return base | {key: _merge_settings(base.get(key), value) for key, value in override.items()}
