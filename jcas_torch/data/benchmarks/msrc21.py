"""The Microsoft Research Cambridge object database, version 2, with TextonBoost's 21 classes and splits."""

from functools import partial

from jcas_torch.constants import UNLABELLED
from jcas_torch.data.benchmarks.download import ensure_local_copy, require_nested_path
from jcas_torch.data.dataset import DatasetSplits
from jcas_torch.data.discovery import index_images, match_masks, read_split_lists
from jcas_torch.data.error_collector import ErrorCollector
from jcas_torch.data.labelled_image import LabelledImage
from jcas_torch.data.masks.reader import LabelMapping, encode_colours
from jcas_torch.io.legend import Legend
from jcas_torch.utils.filesystem import StrPath

SPLIT_LISTS_URL = "http://jamie.shotton.org/work/data/TextonBoostSplits.zip"
ARCHIVE_CHECKSUMS = {
    "http://download.microsoft.com/download/3/3/9/339D8A24-47D7-412F-A1E8-1A415BC48A15/"
    "msrc_objcategimagedatabase_v2.zip": None,
    SPLIT_LISTS_URL: "md5:4d392500f08030b410f6d8c521b9f4c3",
}
SPLIT_LIST_FILENAMES = {"train": "Train.txt", "val": "Validation.txt", "test": "Test.txt"}
CLASS_COLOURS = {
    "building": (128, 0, 0), "grass": (0, 128, 0), "tree": (128, 128, 0), "cow": (0, 0, 128),
    "sheep": (0, 128, 128), "sky": (128, 128, 128), "aeroplane": (192, 0, 0), "water": (64, 128, 0),
    "face": (192, 128, 0), "car": (64, 0, 128), "bicycle": (192, 0, 128), "flower": (64, 128, 128),
    "sign": (192, 128, 128), "bird": (0, 64, 0), "book": (128, 64, 0), "chair": (0, 192, 0),
    "road": (128, 64, 128), "cat": (0, 192, 128), "dog": (128, 192, 128), "body": (64, 64, 0),
    "boat": (192, 64, 0),
}  # fmt: skip
IGNORED_COLOURS = {"void": (0, 0, 0), "horse": (128, 0, 128), "mountain": (64, 0, 0)}


def load(root: StrPath | None = None) -> DatasetSplits:
    directory, errors = ensure_local_copy("msrc21", root, ARCHIVE_CHECKSUMS), ErrorCollector()
    mask_directory = require_nested_path(directory, "GroundTruth", "it is not a copy of MSRC v2")
    images = index_images(mask_directory.with_name("Images"), errors)
    masks = match_masks(images, mask_directory, errors)
    train_list_path = require_nested_path(
        directory, SPLIT_LIST_FILENAMES["train"], f"unpack {SPLIT_LISTS_URL} into it"
    )
    stems = read_split_lists(
        {split: train_list_path.with_name(name) for split, name in SPLIT_LIST_FILENAMES.items()},
        masks,
        errors,
    )
    errors.raise_errors()
    labels = {int(encode_colours(colour)): label for label, colour in enumerate(CLASS_COLOURS.values())}
    label_mapping = LabelMapping(
        labels | {int(encode_colours(colour)): UNLABELLED for colour in IGNORED_COLOURS.values()},
        by_index=False,
    )
    samples = {
        split: [
            LabelledImage(stem, images[stem], (masks[stem],), partial(label_mapping.read_labels, masks[stem]))
            for stem in split_stems
        ]
        for split, split_stems in stems.items()
    }
    legend = Legend(
        names=tuple(CLASS_COLOURS), values=tuple(labels.values()), palette=tuple(CLASS_COLOURS.values())
    )
    return DatasetSplits.from_samples(samples, legend)
