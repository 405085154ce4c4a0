"""Compile each Triton kernel for the GPU named in `sys.argv[1]`, with real launch arguments.

Prints the dot precision and the names of the compiled kernels.
"""

import inspect
import sys
from unittest.mock import patch

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import mangle_type

from jcas_torch.boosting.kernels import cuda
from tests.boosting.test_kernels import (
    make_bin_arguments,
    make_histogram_arguments,
    make_vote_arguments,
)

GPU_TARGETS = {
    "H100": (GPUTarget("cuda", 90, 32), (9, 0), 99),
    "T4": (GPUTarget("cuda", 75, 32), (7, 5), 64),
    "MI200": (GPUTarget("hip", "gfx90a", 64), (9, 0), 64),
}
"""By GPU: the Triton target, the compute capability, and the minimum shared memory per block in KiB."""

target, capability, shared_memory_kib = GPU_TARGETS[sys.argv[1]]
compiled_names = []


class CompileOnlyKernel:
    def __init__(self, kernel):
        self.kernel = kernel

    def __getitem__(self, grid):
        return self.compile_kernel

    def compile_kernel(self, *values):
        if self.kernel.__name__ in compiled_names:
            return
        arguments = inspect.signature(self.kernel.fn).bind(*values).arguments
        constants = {name: value for name, value in arguments.items() if name.isupper()}
        types = {name: "constexpr" if name in constants else mangle_type(v) for name, v in arguments.items()}
        binary = triton.compile(ASTSource(self.kernel, types, constants), target=target)
        assert binary.metadata.shared <= 1024 * shared_memory_kib, binary.metadata.shared
        compiled_names.append(self.kernel.__name__)


if __name__ == "__main__":
    with (
        patch.object(torch.version, "hip", "7.0" if target.backend == "hip" else None),
        patch.object(torch.cuda, "get_device_capability", return_value=capability),
    ):
        precision = cuda._select_dot_precision(torch.device("cuda"))
    cuda._select_dot_precision = lambda device: precision
    for name in (
        "_compute_integrals_kernel",
        "_compute_bins_kernel",
        "_compute_histograms_kernel",
        "_add_votes_kernel",
    ):
        setattr(cuda, name, CompileOnlyKernel(getattr(cuda, name)))
    cuda.compute_bins(*make_bin_arguments(0))
    cuda.compute_histograms(*make_histogram_arguments(42))
    cuda.add_votes(*make_vote_arguments(0))
    print(precision, *compiled_names)
