"""The data layout and signatures common to all kernel backends, and backend selection."""

import threading
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from itertools import accumulate
from typing import Literal, Protocol, Self, cast

import torch
from torch import Tensor

from jcas_torch.boosting.split import SelectedLearner
from jcas_torch.errors import summarize_error
from jcas_torch.runtime.precision import use_full_precision
from jcas_torch.runtime.transfers import copy_to_device

LANE_COUNT = 16
"""The number of features in a search tile, which fills a vector register or a matrix product operand."""

BIN_COUNT = 16
"""The number of bins into which a feature's thresholds divide its values."""

MAX_BOX_SIZE = 255
"""The maximum side length of a box, in cells: its count must fit in 16 bits."""

BackendName = Literal["auto", "numba", "triton", "torch"]

MIN_TRITON_CAPABILITY = (7, 0)
"""The minimum compute capability for Triton. Below it, the Triton compiler may abort the process."""

_TRITON_CHECK_LOCK = threading.Lock()


@dataclass(frozen=True)
class WordMaps:
    """The visual word maps of images of any sizes, flattened in row-major order and concatenated."""

    words: Tensor
    """kinds×cells, uint8."""
    layout: Tensor
    """images×3, int64: each image's cell offset, height and width."""
    image_indices: Tensor
    """The image index of each cell, int32."""
    max_width: int
    """The maximum image width, in cells."""

    @classmethod
    def from_maps(cls, maps: Sequence[Tensor]) -> Self:
        """Flatten and concatenate `maps`, each kinds×h×w."""
        sizes, device = [words.shape[1:] for words in maps], maps[0].device
        cell_counts = [size.numel() for size in sizes]
        layout = [(start, *size) for start, size in zip(accumulate([0, *cell_counts]), sizes, strict=False)]
        image_indices = torch.cat(
            [torch.full([n], i, dtype=torch.int32, device=device) for i, n in enumerate(cell_counts)]
        )
        words = torch.cat([words.flatten(1) for words in maps], 1)
        return cls(words, copy_to_device(layout, device), image_indices, max(w for _, w in sizes))

    def split_by_image(self, values: Tensor) -> list[Tensor]:
        """Split …×cells `values` into a …×h×w view for each image."""
        return [
            values[..., offset : offset + h * w].unflatten(-1, (h, w))
            for offset, h, w in self.layout.tolist()
        ]


@dataclass(frozen=True)
class WordChannels:
    """The channels that box features count. A channel is a set of visual words of one kind."""

    kind: Tensor
    """The word kind of each channel, int64."""
    members: Tensor
    """channels×256, uint8: 1 for the words in the set."""


class KernelBackend(Protocol):
    """A module that implements the kernels."""

    SUPPORTS_CUDA_GRAPH: bool
    """Whether `compute_histograms` can be captured in a CUDA graph."""

    def compute_bins(
        self,
        maps: WordMaps,
        channels: WordChannels,
        cells: Tensor,
        banks: Tensor,
        boxes: Tensor,
        thresholds: Tensor,
    ) -> Tensor: ...

    def compute_histograms(self, bins: Tensor, values: Tensor, group_bounds: Tensor) -> Tensor: ...

    def select_learner(
        self, side_sums: Tensor, shortlist: Tensor, styles: Tensor, smoothing: Tensor | float
    ) -> SelectedLearner: ...

    def add_votes(
        self,
        scores: Tensor,
        maps: WordMaps,
        channels: WordChannels,
        features: Tensor,
        thresholds: Tensor,
        votes: Tensor,
        gates: Tensor,
    ) -> None: ...


def get_backend(device: torch.device, name: BackendName = "auto") -> KernelBackend:
    """Return the backend `name` or, for `auto`, the fastest backend that runs on `device`."""
    return _import_backend(_select_fastest_backend(device) if name == "auto" else name)


def _import_backend(name: BackendName) -> KernelBackend:
    module_name = {"numba": "cpu", "triton": "cuda", "torch": "reference"}[name]
    return cast(KernelBackend, import_module(f"{__package__}.{module_name}"))


def _select_fastest_backend(device: torch.device) -> BackendName:
    if device.type != "cuda":
        return "numba" if device.type == "cpu" else "torch"
    index = torch.cuda.current_device() if device.index is None else device.index
    with _TRITON_CHECK_LOCK:
        return "triton" if _is_triton_usable(torch.device("cuda", index)) else "torch"


@cache
def _is_triton_usable(gpu: torch.device) -> bool:
    """Return whether the Triton kernels run on `gpu`, and warn if they do not.

    This needs a test launch: Triton requires a C compiler, the Python headers and a supported GPU.
    """
    try:
        if torch.cuda.get_device_capability(gpu) < MIN_TRITON_CAPABILITY:
            raise RuntimeError(f"the GPU is too old: compute capability is below {MIN_TRITON_CAPABILITY}")
        check_kernels(_import_backend("triton"), gpu)
    except torch.OutOfMemoryError:
        raise  # This is not a Triton failure, so the result must not be cached.
    except Exception as error:
        warnings.warn(
            f"Triton does not work on {gpu} ({summarize_error(error)}), so boosting uses slower, plain torch",
            stacklevel=1,
        )
        return False
    return True


@use_full_precision()
def check_kernels(kernels: KernelBackend, device: torch.device) -> None:
    """Run `kernels` on a small input, and raise `RuntimeError` if they differ from the CPU reference."""
    actual = _run_test_kernels(kernels, device)
    expected = _run_test_kernels(_import_backend("torch"), torch.device("cpu"))
    for name, result in actual.items():
        if not torch.allclose(result.cpu().float(), expected[name].float(), rtol=1e-4, atol=1e-4):
            raise RuntimeError(f"{name} differs from the reference implementation")


def _run_test_kernels(kernels: KernelBackend, device: torch.device) -> dict[str, Tensor]:
    """Run each kernel on one 6×7 image, with one channel per word and the same box for all channels."""
    cells = torch.arange(6 * 7, device=device)
    lanes = torch.arange(LANE_COUNT, device=device)
    maps = WordMaps.from_maps([(cells % LANE_COUNT).byte().view(1, 6, 7)])
    channels = WordChannels(
        torch.zeros_like(lanes), torch.eye(LANE_COUNT, 256, dtype=torch.uint8, device=device)
    )
    box = torch.tensor([-2, -3, 3, 4], device=device)
    # With 32 rows, the histogram kernel requests its maximum amount of GPU shared memory.
    values = torch.arange(32 * len(cells), dtype=torch.float32).sin().view(32, -1).to(device)

    bin_thresholds = torch.arange(BIN_COUNT - 1, device=device)
    bins = kernels.compute_bins(
        maps, channels, cells, lanes[None], box[None, None], bin_thresholds[None, None]
    )
    sums = kernels.compute_histograms(bins[0], values, torch.tensor([0, len(cells)], device=device))

    features = torch.column_stack([lanes, box.expand(LANE_COUNT, 4)])
    thresholds, gates = values.new_ones(LANE_COUNT), values.new_ones(1, LANE_COUNT)
    votes, scores = values[:LANE_COUNT, :2].contiguous(), values.new_zeros(2, len(cells))
    kernels.add_votes(scores, maps, channels, features, thresholds, votes, gates)
    return {"compute_bins": bins, "compute_histograms": sums, "add_votes": scores}
