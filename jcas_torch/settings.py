"""The base class of all settings."""

from collections.abc import Collection, Mapping
from typing import Any, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, ValidationError

from jcas_torch.errors import InputError

MODEL_FILE_CONTEXT = "file"
"""The pydantic serialisation context for settings that are written to a model file."""


def make_choice_validator(registry: Collection[str]) -> AfterValidator:
    """Return a validator that accepts only the keys of `registry`, so a model file can name no other code."""

    def validate_choice(name: str) -> str:
        if name not in registry:
            raise ValueError(f"expected one of {', '.join(registry)}, not {name!r}")
        return name

    return AfterValidator(validate_choice)


class Settings(BaseModel):
    """Validated, immutable data. Each default is defined once, on a subclass next to the code using it."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    @classmethod
    def from_mapping(cls, values: Mapping[str, Any]) -> Self:
        """Validate the user's `values`, raising an `InputError` that names each invalid key."""
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            messages = (f"{'.'.join(map(str, detail['loc']))}: {detail['msg']}" for detail in error.errors())
            raise InputError(f"bad setting {'; '.join(messages)}") from None
