"""Registry of unary settings by `kind`, populated by importing every module of this package."""

from collections.abc import Mapping
from importlib import import_module
from pathlib import Path
from pkgutil import walk_packages
from typing import Annotated, Any

from pydantic import BeforeValidator, SerializeAsAny

from jcas_torch.unary.base import UnarySettings

for module in walk_packages([str(Path(__file__).parent)], f"{__package__}."):
    import_module(module.name)


def _parse_unary_settings(values: Any) -> Any:
    if not isinstance(values, Mapping):
        return values
    kind, kinds = values.get("kind"), UnarySettings.KINDS
    if not isinstance(kind, str) or kind not in kinds:
        raise ValueError(f"kind: expected one of {', '.join(kinds)}, not {kind!r}")
    return kinds[kind].model_validate(values)


AnyUnarySettings = Annotated[SerializeAsAny[UnarySettings], BeforeValidator(_parse_unary_settings)]
