"""The 100 Arctic and African scenes from Corel, labelled by He, Zemel and Carreira-Perpiñán."""

import numpy as np

from jcas_torch.data import folder
from jcas_torch.data.benchmarks.download import get_cache_directory
from jcas_torch.data.dataset import DatasetSplits
from jcas_torch.data.labelled_image import SPLIT_NAMES
from jcas_torch.errors import InputError
from jcas_torch.utils.filesystem import StrPath

CLASS_NAMES = "hippo_rhino, polar_bear, water, snow, vegetation, ground, sky"
SPLIT_FRACTIONS = (0.45, 0.10)
"""Training and validation fractions, as in the StyP-Boost paper. The remainder is the test split."""


def load(root: StrPath | None = None, shuffle: int | None = None) -> DatasetSplits:
    """Load Corel from the labelled directory `root`, or from the cache.

    The paper's split is unpublished. `shuffle` seeds a random split that replaces the split lists.
    """
    if root is None and not (cache_directory := get_cache_directory("corel")).is_dir():
        raise InputError(
            "dataset=corel: there is no archive to download. Put the 100 images into "
            f"{cache_directory / 'images'} and their masks into {cache_directory / 'masks'}, under the same "
            f"names, with a classes.txt beside them ({CLASS_NAMES} for the values 0 to 6); "
            "or set dataset.root to such a directory"
        )
    splits = folder.load(cache_directory if root is None else root)
    if shuffle is None and splits.test:
        return splits
    samples = sorted(
        (sample for _, split in splits.items() for sample in split.samples), key=lambda sample: sample.stem
    )
    permutation = np.random.default_rng(shuffle or 0).permutation(len(samples))
    split_indices = np.split(permutation, (np.cumsum(SPLIT_FRACTIONS) * len(samples)).round().astype(int))
    split_samples = {
        split: [samples[index] for index in sorted(indices)]
        for split, indices in zip(SPLIT_NAMES, split_indices, strict=True)
    }
    return DatasetSplits.from_samples(
        split_samples, splits.legend, [*splits.notes, f"The split is drawn from seed {shuffle or 0}."]
    )
