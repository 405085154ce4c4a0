"""mIoU on volumes, compared with a 3-D random forest and with the same model on independent slices.

python benchmarks/stacks.py DATA [--sets hippocampus vnc] [--methods volume slices forest] [--seed 0 1]
"""

import argparse
import shutil
import time
from collections.abc import Callable, Iterator
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np
import tifffile
import torch
from forest import MAX_TRAINING_PIXELS
from PIL import Image
from skimage.feature import multiscale_basic_features
from sklearn.ensemble import RandomForestClassifier
from torch import Tensor

from jcas_torch import UNLABELLED, FolderDataset, Segmenter
from jcas_torch.data.dataset import SegmentationDataset
from jcas_torch.data.reference_metadata import ReferenceMetadata
from jcas_torch.io.image import ImageMetadata
from jcas_torch.metrics import confusion, mean_iou
from jcas_torch.reporting.evaluation import Evaluation

SCRIBBLED_SLICES = 0, 4, 9
"""The slices of vnc with scribbles. The rest of the first ten are for validation, the last ten for test."""

VNC_VOXEL_SIZE_NM = 50, 4.6
"""The slice thickness and pixel size, in nanometres."""


class VolumeTask(NamedTuple):
    train: SegmentationDataset
    evaluation: SegmentationDataset


def load_hippocampus(data_directory: Path, split: str, temporary_directory: Path) -> VolumeTask:
    """Use five evenly spaced volumes of the training list for training, and the other 15 for validation."""
    root = shutil.copytree(
        data_directory / "hippocampus", temporary_directory / "hippocampus", copy_function=shutil.copyfile
    )
    stems = (root / "train.txt").read_text().split()
    training_stems = [stems[round(position)] for position in np.linspace(0, len(stems) - 1, 5)]
    (root / "train.txt").write_text("\n".join(training_stems))
    (root / "val.txt").write_text("\n".join(stem for stem in stems if stem not in training_stems))
    return VolumeTask(FolderDataset(root, "train"), FolderDataset(root, "test" if split == "test" else "val"))


def load_vnc(data_directory: Path, split: str, temporary_directory: Path) -> VolumeTask:
    def read_slice(directory_name: str, slice_index: int) -> np.ndarray:
        return np.array(Image.open(data_directory / "vnc" / directory_name / f"z{slice_index:02}.png"))

    def write_dataset(name: str, labels: dict[int, np.ndarray]) -> SegmentationDataset:
        strokes = np.zeros_like(image)
        strokes[list(labels)] = list(labels.values())
        for directory_name, values in ("images", image), ("scribbles", strokes):
            (temporary_directory / name / directory_name).mkdir(parents=True)
            imagej_metadata = {"axes": "ZYX", "unit": "nm", "spacing": VNC_VOXEL_SIZE_NM[0]}
            path = temporary_directory / name / directory_name / "vnc.tif"
            resolution = (1 / VNC_VOXEL_SIZE_NM[1],) * 2
            tifffile.imwrite(path, values, imagej=True, resolution=resolution, metadata=imagej_metadata)
        return FolderDataset(temporary_directory / name)

    image = np.stack([read_slice("images", slice_index) for slice_index in range(20)])
    evaluation_slices = range(10, 20) if split == "test" else sorted(set(range(10)) - set(SCRIBBLED_SLICES))
    return VolumeTask(
        write_dataset(
            "drawn", {slice_index: read_slice("few/strokes", slice_index) for slice_index in SCRIBBLED_SLICES}
        ),
        write_dataset(
            "scored", {slice_index: read_slice("masks", slice_index) + 1 for slice_index in evaluation_slices}
        ),
    )


def build_reference_metadata(dataset: SegmentationDataset) -> ReferenceMetadata:
    return ReferenceMetadata.from_metadata(dataset.metadata)


def evaluate_volume_model(task: VolumeTask, model: str, seed: int) -> Tensor:
    segmenter = Segmenter.preset(model).fit(task.train, seed=seed)
    return Evaluation.from_dataset(segmenter, task.evaluation, ["full"]).confusions["full"].sum(0)


def evaluate_slice_model(task: VolumeTask, model: str, seed: int) -> Tensor:
    """Return the confusion matrix for the same slices and intensity scale, treated as independent images."""
    reference = build_reference_metadata(task.train)

    def convert_slices(dataset: SegmentationDataset) -> list[tuple[Tensor, Tensor]]:
        pairs = zip(dataset, dataset.metadata, strict=True)
        return [(reference.convert_units(image, metadata), mask) for (image, mask), metadata in pairs]

    segmenter = Segmenter.preset(model).fit(convert_slices(task.train), seed=seed)
    num_classes = len(task.train.classes)
    return sum(
        confusion(mask, segmenter(image[None])[0], num_classes)
        for image, mask in convert_slices(task.evaluation)
    )


def evaluate_forest(task: VolumeTask, model: str, seed: int) -> Tensor:
    """Return the confusion matrix of an ilastik-style forest on 3-D filters, at the same intensity scale."""
    reference, rng, feature_cache = build_reference_metadata(task.train), np.random.default_rng(seed), {}

    def compute_features(metadata: ImageMetadata) -> np.ndarray:
        source_volume = metadata.slice.volume
        # Key by file name, since the vnc stack is saved twice: with its scribbles and with its masks.
        if (key := source_volume.stack_id.name) not in feature_cache:
            feature_cache.clear()
            voxels = torch.cat(
                [reference.convert_units(image, metadata) for image in source_volume.slices]
            ).numpy()
            feature_cache[key] = multiscale_basic_features(voxels, sigma_min=1, sigma_max=16, workers=1)
        return feature_cache[key][metadata.slice.slice_index]

    def iterate_labelled_pixels(dataset: SegmentationDataset) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for (_, mask), metadata in zip(dataset, dataset.metadata, strict=True):
            is_labelled = mask.numpy() != UNLABELLED
            yield compute_features(metadata)[is_labelled], mask.numpy()[is_labelled]

    features, labels = map(np.concatenate, zip(*iterate_labelled_pixels(task.train), strict=True))
    sampled_indices = rng.permutation(len(features))[:MAX_TRAINING_PIXELS]
    classifier = RandomForestClassifier(50, max_depth=18, random_state=seed).fit(
        features[sampled_indices], labels[sampled_indices]
    )
    num_classes = len(task.train.classes)
    return sum(
        confusion(torch.from_numpy(ground_truth), torch.from_numpy(classifier.predict(features)), num_classes)
        for features, ground_truth in iterate_labelled_pixels(task.evaluation)
    )


TASK_LOADERS = {"hippocampus": load_hippocampus, "vnc": load_vnc}
METHOD_EVALUATORS: dict[str, Callable[[VolumeTask, str, int], Tensor]] = {
    "volume": evaluate_volume_model,
    "slices": evaluate_slice_model,
    "forest": evaluate_forest,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path, help="a directory with a subdirectory for each dataset")
    parser.add_argument("--sets", nargs="+", choices=TASK_LOADERS, default=list(TASK_LOADERS))
    parser.add_argument("--methods", nargs="+", choices=METHOD_EVALUATORS, default=list(METHOD_EVALUATORS))
    parser.add_argument("--split", choices=("test", "validation"), default="test")
    parser.add_argument("--model", default="hybrid")
    parser.add_argument("--seed", nargs="+", type=int, default=[0])
    arguments = parser.parse_args()

    print(f"{'set':13}{'method':8}seed  mIoU  processor s")
    for name in arguments.sets:
        with TemporaryDirectory() as temporary_directory:
            task = TASK_LOADERS[name](arguments.data, arguments.split, Path(temporary_directory))
            for method, seed in product(arguments.methods, arguments.seed):
                start = time.process_time()
                miou = mean_iou(METHOD_EVALUATORS[method](task, arguments.model, seed))
                print(
                    f"{name:13}{method:8}{seed:4}{miou:6.1f}{time.process_time() - start:13.0f}", flush=True
                )


if __name__ == "__main__":
    main()
