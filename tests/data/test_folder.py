import pickle
import unicodedata

import numpy as np
import pytest
import tifffile
from torch.utils.data import DataLoader

from jcas_torch import UNLABELLED, FolderDataset, InputError
from jcas_torch.data import folder
from jcas_torch.data.validation import check_dataset
from tests.data.builders import (
    CLASS_COLOURS,
    CLASS_NAMES,
    IMAGE_SIZE,
    IMAGES,
    MASKS,
    make_palette_image,
    save_image,
    stack_labels,
    write_dataset,
)


@pytest.mark.parametrize(
    ("image_name", "mask_name"),
    [
        ("p{}.png", "p{}_mask.tif"),
        ("p{}.png", "P{}-GT.png"),
        ("p{}.png", "p{}.png.png"),
        ("img_{}.png", "mask_{}.png"),
        ("{}_sat.png", "{}_mask.png"),
        ("{}_m.png", "{}_m_mask.png"),
        ("day{}/a.b.png", "day{}/a.b_label.png"),
        ("é, [{}].png", unicodedata.normalize("NFD", "é, [{}].png")),
    ],
)
def test_masks_match_images_despite_name_affixes(tmp_path, image_name, mask_name):
    dataset = FolderDataset(
        write_dataset(tmp_path, mask_name=f"masks/{mask_name}", image_name=f"images/{image_name}")
    )
    np.testing.assert_array_equal(stack_labels(dataset), MASKS)
    np.testing.assert_allclose(dataset[-1][0].permute(1, 2, 0), IMAGES[-1] / 255, atol=1e-6)


def test_dataset_supports_pickle_data_loader_and_slicing(tmp_path):
    dataset = pickle.loads(pickle.dumps(FolderDataset(str(write_dataset(tmp_path)))))
    images, masks = next(iter(DataLoader(dataset, batch_size=4)))
    assert images.shape == (4, 3, *IMAGE_SIZE)
    assert masks.shape == (4, *IMAGE_SIZE)
    assert dataset[1:3].stems == ["p1", "p2"]


@pytest.mark.parametrize(
    ("split_lists", "expected"),
    [
        ({}, {"train": "0123"}),
        ({"test_txt": "p3\np1\np3"}, {"train": "02", "test": "13"}),
        ({"train_txt": "p0", "val_txt": "p1", "test_txt": ""}, {"train": "0", "val": "1"}),
        ({"train_txt": '\ufeffp0.JPG\r\n\r\n# day two\r\n"images\\p1.png" \r\n./p2'}, {"train": "012"}),
    ],
)
def test_split_lists_assign_images(tmp_path, split_lists, expected):
    splits = folder.load(write_dataset(tmp_path, **split_lists))
    assert {name: "".join(stem[1] for stem in split.stems) for name, split in splits.items()} == expected


def test_split_has_classes_of_full_dataset(tmp_path):
    test_split = FolderDataset(write_dataset(tmp_path, test_txt="p2"), "test")
    assert len(test_split.classes) == len(FolderDataset(tmp_path)) == 4
    np.testing.assert_array_equal(stack_labels(test_split), MASKS[2:3])
    with pytest.raises(InputError, match=r"val\.txt"):
        FolderDataset(tmp_path, "val")


def test_excluded_images_are_listed_in_notes(tmp_path):
    save_image(IMAGES[0], write_dataset(tmp_path, train_txt="p0\np1\np2") / "images/extra.png")
    unlabelled_note, unlisted_note = folder.load(tmp_path).notes
    assert "extra" in unlabelled_note
    assert "p3" in unlisted_note


def test_pascal_voc_layout_is_loaded(tmp_path):
    masks = np.array(MASKS)
    masks[:, 0] = UNLABELLED
    palette = [*CLASS_COLOURS, *[(1, 2, 3)] * 251, (224, 224, 192)]
    write_dataset(
        tmp_path,
        [make_palette_image(mask, palette) for mask in masks],
        "SegmentationClass/p{}.png",
        "JPEGImages/p{}.jpg",
    )
    save_image(MASKS[0], tmp_path / "SegmentationObject/p0.png")
    (list_directory := tmp_path / "ImageSets/Segmentation").mkdir(parents=True)
    for name, text in {"train": "p0\np1", "val": "p2\np3", "trainval": "p0\np1\np2\np3"}.items():
        (list_directory / f"{name}.txt").write_text(text)
    np.testing.assert_array_equal(stack_labels(FolderDataset(tmp_path, "val")), masks[2:])


@pytest.mark.parametrize(
    ("root", "error_pattern"),
    [(None, r"dataset\.root"), ("absent", "no such directory"), ("images", "no labels")],
)
def test_invalid_root_raises_input_error(tmp_path, root, error_pattern):
    with pytest.raises(InputError, match=error_pattern):
        folder.load(root and write_dataset(tmp_path) / root)


def test_all_errors_are_reported_in_one_exception(tmp_path):
    write_dataset(tmp_path, train_txt="p0\np1\nghost", test_txt="p1")
    (tmp_path / "images/p0.png").write_bytes(b"damaged")
    save_image(MASKS[1][:20], tmp_path / "masks/p1.png")
    (tmp_path / "masks/p2.png").write_bytes(b"damaged")
    save_image(IMAGES[3], tmp_path / "images/p3.jpg")
    save_image(MASKS[3], tmp_path / "masks/p3_mask.png")
    save_image(MASKS[0], tmp_path / "masks/orphan.png")
    with pytest.raises(InputError, match="8 problems") as exception_info:
        folder.load(tmp_path)
    for fragment in (
        "p0.png",
        "64×20",
        "p2.png",
        "p3.jpg",
        "p3_mask.png",
        "orphan",
        "ghost",
        "train.txt too",
    ):
        assert fragment in str(exception_info.value)


def test_check_dataset_counts_training_pixels(tmp_path):
    masks = np.array(MASKS)
    masks[:, :12] = UNLABELLED
    save_image(
        0 * IMAGES[0],
        write_dataset(tmp_path, masks, classes_txt="\n".join([*CLASS_NAMES, "rot"]), test_txt="p3")
        / "images/p0.png",
    )
    summary = check_dataset(folder.load(tmp_path))
    labelled_pixels = masks[:3, 12:]
    assert [class_count.pixel_fraction for class_count in summary.classes] == pytest.approx(
        [(labelled_pixels == label).mean() for label in range(5)]
    )
    assert [class_count.image_count for class_count in summary.classes] == [3, 1, 2, 3, 0]
    assert "rot" in summary.notes[0]
    assert "blank: p0" in summary.notes[1]


def test_check_dataset_reports_all_invalid_images(tmp_path):
    write_dataset(tmp_path, image_name="images/p{}.tif")
    tifffile.imwrite(tmp_path / "images/p1.tif", IMAGES[1].astype(np.uint16) * 16)
    tifffile.imwrite(tmp_path / "images/p2.tif", np.dstack(IMAGES[:2]))
    save_image(IMAGES[3][:2, :2], tmp_path / "images/p3.tif")
    with pytest.raises(InputError, match=r"(?s)p3.tif.*too small.*p2.tif.*6 channels.*p1.tif.*bit depth"):
        check_dataset(folder.load(tmp_path))


def test_check_dataset_requires_one_training_image_and_two_classes(tmp_path):
    assert len(check_dataset(folder.load(write_dataset(tmp_path, MASKS[:1]))).classes) == 4
    with pytest.raises(InputError, match="at least two classes"):
        check_dataset(folder.load(write_dataset(tmp_path, [0 * MASKS[0]])))
    with pytest.raises(InputError, match="no image is left for training"):
        check_dataset(folder.load(write_dataset(tmp_path, MASKS[:1], test_txt="p0")))


def test_class_in_single_image_adds_cross_validation_note(tmp_path):
    masks = [np.minimum(mask, 2) for mask in MASKS]
    masks[0][:2, :2] = 3
    (note,) = check_dataset(folder.load(write_dataset(tmp_path, masks))).notes
    assert "only one image" in note
    assert note.endswith("class 3.")
    (tmp_path / "test.txt").write_text("p1")
    assert not check_dataset(folder.load(tmp_path)).notes
