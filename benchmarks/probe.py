"""Test mIoU of a DINOv2 linear probe: with and without `RandomField`.

python benchmarks/probe.py DATA --cache FOLDER [--sets corel msrc21]
"""

import argparse
from collections.abc import Iterable, Sequence
from operator import itemgetter
from pathlib import Path

from inputs import load_dataset
from pretrained import PatchProbe, load_patch_features
from torch import Tensor

from jcas_torch import RandomField
from jcas_torch.data.dataset import DatasetSplits, SegmentationDataset
from jcas_torch.metrics import confusion, mean_iou
from jcas_torch.utils.progress import track_progress
from jcas_torch.utils.sequences import LazySequence

DATASET_NAMES = ("corel", "msrc21", "camvid", "graz02")
METHOD_NAMES = ("probe", "+ RandomField")


def load_split(
    split: SegmentationDataset, cache_directory: Path
) -> tuple[Sequence[Tensor], Sequence[Tensor], Sequence[Tensor]]:
    """Return lazy sequences of the images, patch features and masks of `split`."""
    images, masks = LazySequence(itemgetter(0), split), LazySequence(itemgetter(1), split)
    cache_files = [cache_directory / f"{Path(stem).name}.npy" for stem in split.stems]
    return images, LazySequence(load_patch_features, images, cache_files), masks


def evaluate_methods(splits: DatasetSplits, cache_directory: Path) -> list[float]:
    """Fit on the training split, and return the test mIoU of each method in `METHOD_NAMES`."""
    assert splits.test is not None
    num_classes = len(splits.train.classes)
    images, features, masks = load_split(splits.train, cache_directory)
    probe = PatchProbe(features, masks, num_classes)
    sizes = [image.shape[1:] for image in images]
    field = RandomField(num_classes).fit(
        images, LazySequence(probe, features, sizes, range(len(sizes))), masks
    )

    images, features, masks = load_split(splits.test, cache_directory)
    logits = LazySequence(probe, features, [image.shape[1:] for image in images])
    predictions: list[Iterable[Tensor]] = [
        (scores.max(0).indices for scores in logits),
        (labels["full"] for labels in field.stream(zip(images, logits, strict=True))),
    ]
    rows = track_progress(zip(masks, *predictions, strict=True), "Testing", len(masks))
    matrices = [
        [confusion(mask, labels, num_classes) for labels in image_predictions]
        for mask, *image_predictions in rows
    ]
    return [
        mean_iou(sum(method_matrices[1:], method_matrices[0]))
        for method_matrices in zip(*matrices, strict=True)
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path, help="a directory with a subdirectory for each dataset")
    parser.add_argument("--sets", nargs="+", choices=DATASET_NAMES, default=DATASET_NAMES)
    parser.add_argument("--cache", type=Path, required=True, help="the cache directory for patch features")
    arguments = parser.parse_args()

    print(f"{'':8}", *(f"{method:>14}" for method in METHOD_NAMES))
    for name in arguments.sets:
        mious = evaluate_methods(load_dataset(arguments.data, name), arguments.cache / name)
        print(f"{name:8}", *(f"{miou:14.1f}" for miou in mious), flush=True)


if __name__ == "__main__":
    main()
