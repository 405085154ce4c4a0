"""A simulated GPU, so that a tensor on the wrong device fails a test on any machine.

Its tensors are CPU tensors with a flag, and every call is checked against CUDA's rules on mixing devices. It
does not test CUDA kernels.
"""

from collections import Counter

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map

SIMULATED_DEVICE = torch.device("xpu")
"""Not `cuda`, which would select the Triton backend."""

SYNCHRONIZING_CALLS = {
    "item",
    "tolist",
    "cpu",
    "__bool__",
    "__int__",
    "__float__",
    "nonzero",
    "unique",
    "bincount",
}
"""Calls that synchronise with a GPU, because Python needs a tensor's values or a data-dependent shape."""


def is_on_simulated_device(value):
    if isinstance(value, Tensor):
        return vars(value).get("is_simulated", False)
    return isinstance(value, torch.device) and value == SIMULATED_DEVICE


class SimulatedDeviceMode(TorchFunctionMode):
    """Within this context, tensors can be created on and moved to `SIMULATED_DEVICE`."""

    def __init__(self):
        super().__init__()
        self.sync_counts = Counter()

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, func.__name__
        if name in ("__get__", "__set__"):
            return _access_attribute(func, args)
        if name in ("_parse_to", "device", "_has_compatible_shallow_copy_type"):
            return func(*args, **kwargs)
        leaves = _list_leaves((*args, *kwargs.values()))
        tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        devices = [leaf for leaf in leaves if isinstance(leaf, torch.device)]
        if name in ("to", "cpu"):
            on_device = (
                name == "to" and "cpu" not in args[1:2] and is_on_simulated_device((devices or tensors)[-1])
            )
        elif name in ("__getitem__", "__setitem__"):
            on_device, indices = is_on_simulated_device(args[0]), _list_leaves(args[1])
            assert on_device or not any(is_on_simulated_device(index) and index.ndim for index in indices), (
                "device index on CPU"
            )
        elif name == "copy_":
            on_device = is_on_simulated_device(args[0])
        else:
            on_device = any(map(is_on_simulated_device, devices or tensors))
            if on_device and not devices:
                assert all(is_on_simulated_device(tensor) or not tensor.ndim for tensor in tensors), (
                    f"{name} mixes devices"
                )
                assert not name.endswith("_") or name.endswith("__") or is_on_simulated_device(tensors[0]), (
                    f"{name} on CPU"
                )
            assert not on_device or name not in ("numpy", "__array__"), "NumPy requires a CPU tensor"
            assert not on_device or kwargs.get("generator") is None, f"{name} got a CPU generator"
        if any(map(is_on_simulated_device, devices)):
            args, kwargs = tree_map(_replace_device_with_cpu, (args, kwargs))
        blocking_upload = (
            name == "to"
            and on_device
            and not is_on_simulated_device(args[0])
            and not kwargs.get("non_blocking")
        )
        if (
            blocking_upload
            or (name in ("tensor", "new_tensor") and on_device)
            or (name in SYNCHRONIZING_CALLS and is_on_simulated_device(args[0]))
        ):
            self.sync_counts[name] += 1
        result = func(*args, **kwargs)
        if (
            name in ("to", "cpu", "as_tensor")
            and result is args[0]
            and on_device != is_on_simulated_device(result)
        ):
            result = result.clone()
        return _set_device_flag(result, on_device)


def _list_leaves(value):
    """Flatten nested tuples and lists. `tree_leaves` would take most of a simulated call's time."""
    if not isinstance(value, tuple | list):
        return [value]
    return [leaf for item in value for leaf in _list_leaves(item)]


def _replace_device_with_cpu(value):
    return torch.device("cpu") if isinstance(value, torch.device) else value


def _access_attribute(func, args):
    name, on_device = func.__self__.__name__, is_on_simulated_device(args[0])
    if func.__name__ == "__set__":
        if name == "data":
            args[0].is_simulated = is_on_simulated_device(args[1])
        return func(*args)
    if on_device and name in ("device", "is_cpu"):
        return name == "device" and SIMULATED_DEVICE
    return _set_device_flag(func(*args), on_device)


def _set_device_flag(result, on_device):
    for leaf in _list_leaves(result):
        if isinstance(leaf, Tensor):
            leaf.is_simulated = on_device
    return result
