"""Modules whose tensor shapes depend on the training data, and validation of their loaded state."""

from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from jcas_torch.errors import InputError

MAX_SPATIAL_SIZE = 4096
"""The upper bound on a stride, bin size or neighbourhood size, which set image padding and so memory use."""

StateChecks = Iterator[tuple[str, object]]
"""Pairs of a state name and whether it is valid. Each check may assume that the earlier ones passed."""


class ResizableModule(nn.Module):
    """A module that resizes its direct buffers and parameters to match the `state_dict` that it loads.

    Register them empty and assign them in `fit`; `.to()` and `state_dict()` then work as usual.
    """

    ADDED_BUFFERS: ClassVar[Mapping[str, Any]] = {}
    """The values of buffers that a released `state_dict` lacks, with which it predicts as it did."""

    def __init__(self) -> None:
        super().__init__()
        self.register_load_state_dict_pre_hook(_resize_tensors)

    def check_state(self, num_classes: int) -> StateChecks:
        """Yield the invariants of this module's direct state. Its submodules are already validated."""
        yield from ()


def validate_state(model: nn.Module, num_classes: int) -> None:
    """Raise `InputError` if the state of `model` would cause out-of-bounds reads or excessive allocations.

    The kernels do no bounds checking, and a checksum does not detect a deliberately crafted file.
    """
    for name, tensor in model.state_dict().items():
        if tensor.isnan().any() or (not tensor.numel() and max(tensor.shape) > 1 << 16):
            raise InputError(f"{name} contains NaN or has an invalid shape")
    for module_name, module in reversed(list(model.named_modules())):
        for name, is_valid in module.check_state(num_classes) if isinstance(module, ResizableModule) else ():
            if not is_valid:
                raise InputError(f"{module_name}.{name}".lstrip(".") + " has an invalid shape or value")


def are_indices_in_range(indices: Tensor, limit: int) -> bool:
    """Return whether all `indices` are in [0, `limit`)."""
    return bool(((indices >= 0) & (indices < limit)).all())


def _resize_tensors(module: ResizableModule, state: dict[str, Any], prefix: str, *_: Any) -> None:
    for name, value in module.ADDED_BUFFERS.items():
        state.setdefault(prefix + name, torch.tensor(value))
    for name, tensor in (*module.named_buffers(recurse=False), *module.named_parameters(recurse=False)):
        if prefix + name in state:
            tensor.data = tensor.new_empty(state[prefix + name].shape)
