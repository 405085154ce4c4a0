"""The rate at which novelty detection flags a dataset's held-out images, and images of other datasets.

python benchmarks/novelty.py DATA [--counts 1 2 5 20] [--split test]

Novelty detection needs no unary and no field, so neither is trained. Tune settings with `--split train`,
which holds out the training images that were not sampled.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from inputs import load_dataset, select_evenly_spaced

from jcas_torch import UNLABELLED, InputError, Segmenter
from jcas_torch.constants import NOVELTY_THRESHOLD
from jcas_torch.data.dataset import SegmentationDataset
from jcas_torch.data.labelled_image import LabelledImage
from jcas_torch.io.image import read_image

PHOTO_DATASETS = "graz02", "corel", "msrc21", "camvid", "cracks"
DOMAIN_DATASETS = "vnc", "chase", "uhcs", "dubai", "dsb2018", "magnetic_tile"

MAX_IN_DOMAIN_IMAGES, MAX_OUT_OF_DOMAIN_IMAGES = 20, 3
"""The maximum number of images evaluated from the training dataset, and from each other dataset."""


def has_multiple_classes(pair: LabelledImage) -> bool:
    return np.count_nonzero(pair.count_labels()[1][:UNLABELLED]) > 1


def fit_novelty_detector(dataset: SegmentationDataset) -> Segmenter:
    model = Segmenter.preset()
    model.novelty.fit(model.prepare_training_examples(dataset), torch.Generator().manual_seed(0))
    return model


def compute_flagged_percent(model: Segmenter, images: list[torch.Tensor]) -> float:
    """Return the percentage of `images` flagged as novel, including those rejected for their intensities."""
    image_count = 0
    for image in images:
        try:
            image_count += model.novelties(image[None])[0] > NOVELTY_THRESHOLD
        except InputError:
            image_count += 1
    return 100 * image_count / len(images)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a directory with a subdirectory for each dataset")
    parser.add_argument("--counts", nargs="+", type=int, default=[1, 2, 5, 20], help="training set sizes")
    parser.add_argument("--split", choices=["train", "test"], default="test")
    options = parser.parse_args()
    datasets = {name: load_dataset(options.data, name) for name in PHOTO_DATASETS + DOMAIN_DATASETS}
    evaluation_splits = {name: getattr(splits, options.split) for name, splits in datasets.items()}
    samples = {
        name: [read_image(pair.image_path) for pair in select_evenly_spaced(split, MAX_OUT_OF_DOMAIN_IMAGES)]
        for name, split in evaluation_splits.items()
    }
    print("% flagged, own / others, after training on", *options.counts, "images", sep="\t")
    rates = []
    for name, splits in datasets.items():
        out_of_domain_images = [
            image for out_of_domain, images in samples.items() if out_of_domain != name for image in images
        ]
        # A model needs two classes, even from one image.
        multiclass_dataset = SegmentationDataset(
            filter(has_multiple_classes, splits.train.samples), splits.legend
        )
        row = []
        for image_count in options.counts:
            max_count = len(multiclass_dataset) // (2 if options.split == "train" else 1)
            training = SegmentationDataset(
                select_evenly_spaced(multiclass_dataset, min(image_count, max_count)), splits.legend
            )
            held_out = SegmentationDataset(
                (p for p in evaluation_splits[name].samples if p not in training.samples), splits.legend
            )
            in_domain = [
                read_image(pair.image_path)
                for pair in select_evenly_spaced(held_out, min(MAX_IN_DOMAIN_IMAGES, len(held_out)))
            ]
            model = fit_novelty_detector(training)
            row.append(
                (
                    compute_flagged_percent(model, in_domain),
                    compute_flagged_percent(model, out_of_domain_images),
                )
            )
        rates.append(row)
        print(
            name,
            *(f"{in_domain:.0f} / {out_of_domain:.0f}" for in_domain, out_of_domain in row),
            sep="\t",
            flush=True,
        )
    print(
        "mean",
        *(f"{in_domain:.1f} / {out_of_domain:.0f}" for in_domain, out_of_domain in np.mean(rates, 0)),
        sep="\t",
    )


if __name__ == "__main__":
    main()
