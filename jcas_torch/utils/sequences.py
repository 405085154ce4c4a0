"""Lazily evaluated sequences, so that a dataset never has to fit in memory."""

from collections.abc import Callable, Sequence
from typing import Any


class LazySequence[T](Sequence[T]):
    """`map(function, *sequences)` with a length and random access. Results are not cached."""

    def __init__(self, function: Callable[..., T], *sequences: Sequence[Any]) -> None:
        self.function = function
        self.sequences = sequences

    def __len__(self) -> int:
        return len(self.sequences[0])

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return select_items(self, range(len(self))[index])
        normalized_index = range(len(self))[index]
        return self.function(*(sequence[normalized_index] for sequence in self.sequences))


def select_items[T](sequence: Sequence[T], indices: Sequence[int]) -> Sequence[T]:
    """Return a lazy view of `sequence` at `indices`."""
    return LazySequence(sequence.__getitem__, indices)
