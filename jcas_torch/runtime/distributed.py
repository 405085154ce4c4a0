"""Data parallelism across the processes that `torchrun` starts.

Every rank runs the same code with the same seeds. Each computes its shard of the expensive steps and then
gathers the results of the other ranks. With a single process, the collective operations are no-ops.
"""

import atexit
import io
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn
from torch import distributed as dist

from jcas_torch.errors import InputError
from jcas_torch.utils.sequences import select_items

RESULTS_PER_GATHER = 32
"""Results that each rank computes between two gathers. This bounds the message size and the wait time."""

PROCESS_GROUP_TIMEOUT = timedelta(hours=2)
"""Timeout of collective operations. A process exit is detected at once, an unreachable host only by this."""


@dataclass(frozen=True)
class DistributedContext:
    """The `rank` and `world_size` of this process. All ranks must call the same methods in the same order."""

    rank: int = 0
    world_size: int = 1

    def get_shard[T](self, items: Sequence[T]) -> Sequence[T]:
        """Return this rank's contiguous shard of `items`, which may be empty."""
        return items[
            self.rank * len(items) // self.world_size : (self.rank + 1) * len(items) // self.world_size
        ]

    def sum_over_ranks(self, tensor: Tensor) -> Tensor:
        """Return the sum of `tensor` over all ranks."""
        if self.world_size > 1:
            tensor = tensor.clone(memory_format=torch.contiguous_format)
            with _convert_communication_errors():
                dist.all_reduce(tensor)
        return tensor

    def gather_values[T](self, value: T) -> list[T]:
        """Return the `value` of every rank. GPU tensors are loaded onto this rank's GPU."""
        if self.world_size == 1:
            return [value]
        torch.save(value, buffer := io.BytesIO())
        messages: list[Any] = [None] * self.world_size
        with _convert_communication_errors():
            dist.all_gather_object(messages, buffer.getvalue())
        return [
            torch.load(io.BytesIO(message), _map_storage_location, weights_only=False) for message in messages
        ]

    def run_on_rank_zero[T](self, function: Callable[[], T]) -> T:
        """Call `function` on rank 0 only, e.g. to write a file, and broadcast its result or `InputError`."""
        if self.world_size == 1:
            return function()
        result: Any = None
        try:
            result = None if self.rank else function()
        except InputError as error:
            result = error
        if isinstance(result := self.gather_values(result)[0], InputError):
            raise result
        return result

    def broadcast_state(self, module: nn.Module) -> None:
        """Load rank 0's state into `module`. All ranks fit the same model, but their rounding may differ."""
        if self.world_size > 1:
            module.load_state_dict(self.run_on_rank_zero(module.state_dict))

    def map_items[T, R](
        self, stream: Callable[[Sequence[T]], Iterable[R]], items: Sequence[T]
    ) -> Iterator[R]:
        """Yield a result for each of `items`, in order. Each rank passes only its shard to `stream`."""
        local_results = iter(stream(select_items(items, range(self.rank, len(items), self.world_size))))
        if self.world_size == 1:
            yield from local_results
            return
        for _ in range(0, len(items), RESULTS_PER_GATHER * self.world_size):
            results_by_rank = self.gather_values(list(islice(local_results, RESULTS_PER_GATHER)))
            yield from (
                results_by_rank[i % self.world_size][i // self.world_size]
                for i in range(sum(map(len, results_by_rank)))
            )


SINGLE_PROCESS = DistributedContext()
"""The default everywhere, so that a process group that the caller created is never used."""


def is_distributed_launch() -> bool:
    """Return whether `torchrun` started this process as one of several."""
    return "RANK" in os.environ and int(os.environ.get("WORLD_SIZE", 1)) > 1


def get_local_rank() -> int:
    """Return the index of this process among the job's processes on the same host."""
    return int(os.environ.get("LOCAL_RANK", 0))


def join_process_group(device: torch.device) -> DistributedContext:
    """Initialise the process group if `torchrun` started several processes, and return the context."""
    if not is_distributed_launch():
        return SINGLE_PROCESS
    if device.type == "cuda":
        torch.cuda.set_device(device)  # `gather_values` and NCCL use the current device.
    if not dist.is_initialized():
        with _convert_communication_errors():
            try:
                dist.init_process_group(
                    "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo", timeout=PROCESS_GROUP_TIMEOUT
                )
            except ValueError as error:
                raise InputError(f"WORLD_SIZE is set, but not as torchrun sets it: {error}") from error
        atexit.register(dist.destroy_process_group)
    return DistributedContext(dist.get_rank(), dist.get_world_size())


@contextmanager
def _convert_communication_errors() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        raise InputError(f"lost another process of the job: {str(error).splitlines()[0]}") from error


def _map_storage_location(storage: Any, location: str) -> Any:
    return storage.cuda() if location.startswith("cuda") else storage
