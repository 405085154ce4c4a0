"""The names and the scaling that a file states for its channels, and matching of channels by name."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple, Self

from jcas_torch.errors import InputError
from jcas_torch.utils.filesystem import format_list

GENERATED_NAME_PATTERN = re.compile(
    r"(?i)(channel|chan|ch|c|band|layer|lyr)[\W_]*[\d:]*|c:\d+/\d+.*|\d{0,2}|default|none|unknown"
    r"|.*\.(tiff?|png|jpe?g)"
)
"""Matches what programs write for a channel without a name: its index, or the file that it came from."""

ChannelNames = tuple[str, ...]
"""One name for each channel, or "" for an unnamed one. It is empty if no channel has a name."""

BandScaling = tuple[tuple[float, float], ...]
"""The (scale, offset) from stored to physical values, for each channel or once for all. Empty if unknown."""

IDENTITY_SCALING: BandScaling = ((1.0, 0.0),)
"""The scaling of a file whose format can state one, but which does not."""


class ChannelMetadata(NamedTuple):
    names: ChannelNames = ()
    scaling: BandScaling = ()

    @classmethod
    def from_file(cls, channel_count: int, names: Iterable[object], scaling: BandScaling = ()) -> Self:
        """Build the metadata without generated `names`. They are ignored unless each channel has one."""
        texts = (str(name or "").strip() for name in names)
        stated_names = tuple("" if GENERATED_NAME_PATTERN.fullmatch(text) else text for text in texts)
        return cls(
            stated_names if len(stated_names) == channel_count and any(stated_names) else (),
            scaling[:1] if len(set(scaling)) == 1 else scaling,
        )

    def select_channels(self, indices: Sequence[int]) -> "ChannelMetadata":
        return ChannelMetadata(
            self.names and tuple(self.names[index] for index in indices),
            tuple(self.scaling[index] for index in indices) if len(self.scaling) > 1 else self.scaling,
        )

    def find_indices(self, expected_names: ChannelNames) -> list[int] | None:
        """Return the index of each of `expected_names`, or None if the channels stay as they are.

        They do if they are in that order already, or either side has no names. A missing channel raises
        `InputError`.
        """
        if not (self.names and expected_names):
            return None
        if (indices := match_channel_names(self.names, expected_names)) is None:
            raise InputError(
                f"images: has the channels {format_list(map(repr, self.names), 12)}, but the training images "
                f"have {format_list(map(repr, expected_names), 12)}; if these are the same channels in the "
                "same order, set match_channels=false (model.match_channels=false in training)"
            )
        return None if indices == tuple(range(len(self.names))) else list(indices)


NO_CHANNEL_METADATA = ChannelMetadata()


def select_common_names(names_by_image: Iterable[ChannelNames]) -> ChannelNames:
    """Return the most frequent channel names. Of equally frequent ones, it returns the first."""
    counts = Counter(filter(None, names_by_image))
    return max(counts, key=counts.__getitem__, default=())


@lru_cache(maxsize=256)
def match_channel_names(names: ChannelNames, expected_names: ChannelNames) -> tuple[int, ...] | None:
    """Return the index in `names` of each of `expected_names`, or None if one is missing.

    Case and separators are ignored, as are words in all names of an image, such as its date or well.
    """
    words, expected_words = (list(map(_split_words, group)) for group in (names, expected_names))
    return _match_words(words, expected_words) or _match_words(
        _remove_shared_words(words), _remove_shared_words(expected_words)
    )


def _split_words(name: str) -> list[str]:
    return re.findall(r"[^\W_]+", name.casefold())


def _remove_shared_words(words: list[list[str]]) -> list[list[str]]:
    shared_words = set(words[0]).intersection(*words)
    return [[word for word in name if word not in shared_words] or name for name in words]


def _match_words(words: list[list[str]], expected_words: list[list[str]]) -> tuple[int, ...] | None:
    keys, expected_keys = (list(map("".join, group)) for group in (words, expected_words))
    unused_indices, indices = list(range(len(keys))), {}
    for position, key in enumerate(expected_keys):
        if matches := [index for index in unused_indices if key and keys[index] == key]:
            indices[position] = matches[0]
            unused_indices.remove(matches[0])
    # The remaining channels are paired in order, if one of each pair is unnamed.
    positions = [position for position in range(len(expected_keys)) if position not in indices]
    if positions and len(positions) != len(unused_indices):
        return None
    for position, index in zip(positions, unused_indices, strict=False):
        if expected_keys[position] and keys[index]:
            return None
        indices[position] = index
    return tuple(indices[position] for position in range(len(expected_keys)))
