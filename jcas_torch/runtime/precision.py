"""Full float32 arithmetic regardless of the caller's default dtype, autocast, TF32 flags or module dtype."""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Self

import torch
from torch import Tensor, nn

_BACKEND_OPERATIONS: tuple[Any, ...] = (
    torch.backends.cuda.matmul,
    torch.backends.cudnn.conv,  # type: ignore[attr-defined]
    torch.backends.mkldnn.matmul,  # type: ignore[attr-defined]
    torch.backends.mkldnn.conv,  # type: ignore[attr-defined]
)
"""The operations used here that torch may run in TF32 or bfloat16. Each has an `fp32_precision`."""


@contextmanager
def use_full_precision() -> Iterator[None]:
    """Use full float32 without gradients or inference mode, whose tensors could never be refitted."""
    with (
        _FULL_FLOAT32_GUARD,
        torch.inference_mode(False),
        torch.no_grad(),
        torch.autocast("cpu", enabled=False),
        torch.autocast("cuda", enabled=False),
    ):
        yield


class _FullFloat32Guard:
    """A reference-counted guard: the flags are process-wide, so only the last exit restores them."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.reference_count = 0
        self.restore_stack = ExitStack()

    def __enter__(self) -> None:
        with self.lock:
            if not self.reference_count:
                self.restore_stack = _set_full_float32()
            self.reference_count += 1

    def __exit__(self, *_: object) -> None:
        with self.lock:
            self.reference_count -= 1
            if not self.reference_count:
                self.restore_stack.close()


_FULL_FLOAT32_GUARD = _FullFloat32Guard()


def _set_full_float32() -> ExitStack:
    """Select full float32 everywhere. Closing the returned stack restores the caller's settings."""
    with ExitStack() as restore_stack:
        restore_stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(torch.float32)
        # Setting the legacy flag, below, also overwrites some of these.
        for operation in _BACKEND_OPERATIONS:
            restore_stack.callback(_restore_precision, operation, operation.fp32_precision)
        # Most operations inherit the global flag. Their flags stay unset, so they still inherit afterwards.
        restore_stack.enter_context(torch.backends.flags(fp32_precision="ieee"))
        for operation in _BACKEND_OPERATIONS:
            if operation.fp32_precision != "ieee":
                # Restored before the global flag, so that an explicit value equal to it stays explicit.
                restore_stack.callback(_restore_precision, operation, operation.fp32_precision)
                operation.fp32_precision = "ieee"
        # torch raises if this legacy flag conflicts with those above. It is safe to read at this point.
        if (legacy_precision := torch.get_float32_matmul_precision()) != "highest":
            restore_stack.callback(torch.set_float32_matmul_precision, legacy_precision)
            torch.set_float32_matmul_precision("highest")
        return restore_stack.pop_all()


def _restore_precision(operation: Any, precision: str) -> None:
    """Restore `precision`. Inheritance ("none") is tried first, as torch hides whether a value was set."""
    for value in "none", precision:
        if operation.fp32_precision != precision:
            operation.fp32_precision = value


class Float32Module(nn.Module):
    """A module that `.to()` moves but `.half()` and `.double()` do not cast: kernels read float32."""

    # A parent's `.half()` calls only this on its children. No public method or hook sees it, and casting
    # back later would not recover the lost precision.
    @use_full_precision()
    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        def apply_without_cast(tensor: Tensor) -> Tensor:
            converted = fn(tensor)
            return converted if converted.dtype == tensor.dtype else tensor.to(converted.device)

        return super()._apply(apply_without_cast, recurse)
