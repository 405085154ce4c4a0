"""Error handling for optional dependencies, which only some file formats and commands need."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from jcas_torch.errors import InputError


@contextmanager
def require_extra(extra: str, required_by: Path | str) -> Iterator[None]:
    """Convert a `ModuleNotFoundError` in the block to an `InputError` that says how to install `extra`.

    `required_by` is the file or command that the message names.
    """
    try:
        yield
    except ModuleNotFoundError as error:
        raise InputError(
            f"{required_by}: needs {error.name}, which is not installed; "
            f'run pip install "jcas-torch[{extra}]"'
        ) from error


def require_display(command: str, advice: str) -> None:
    """Raise `InputError` if there is no display, in which case Qt would abort the process."""
    if sys.platform == "linux" and not {"DISPLAY", "WAYLAND_DISPLAY", "QT_QPA_PLATFORM"} & os.environ.keys():
        raise InputError(f"{command}: needs a display, but DISPLAY is not set; {advice}")
