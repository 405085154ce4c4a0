"""Masks, scribbles and corrected predictions in one dataset."""

import numpy as np
import pytest

from jcas_torch import UNLABELLED, FolderDataset, InputError
from jcas_torch.data.class_matching import match_classes
from jcas_torch.data.scribbles import read_mask_stroke_table
from jcas_torch.io.legend import Legend
from tests.data.builders import (
    CLASS_COLOURS,
    CLASS_NAMES,
    IMAGES,
    MASKS,
    save_image,
    stack_labels,
    write_dataset,
    write_text_or_json,
)

IS_STROKE = np.indices(MASKS[0].shape)[0] == 20
CLASS_LIST = "\n".join(CLASS_NAMES)


def write_strokes(root, index, values=(1, 2, 3, 4)):
    """Write image `index` with one stroke across it, and return the expected labels."""
    save_image(IMAGES[index], root / f"images/p{index}.png")
    save_image(np.array(values, np.uint8)[MASKS[index]] * IS_STROKE, root / f"scribbles/p{index}.png")
    return np.where(IS_STROKE, MASKS[index], UNLABELLED)


@pytest.mark.parametrize(
    ("mask_values", "stroke_values", "files"),
    [
        ([0, 1, 2, 3], [1, 2, 3, 4], {}),
        ([0, 1, 2, 3], [1, 2, 3, 4], {"classes_txt": CLASS_LIST}),
        ([1, 2, 3, 4], [1, 2, 3, 4], {"classes_txt": CLASS_LIST}),
        ([0, 2, 3, 5], [1, 3, 4, 6], {}),
        ([0, 85, 170, 255], [1, 2, 3, 4], {}),
        (CLASS_COLOURS, [1, 2, 3, 4], {}),
        ([0, 9, 5, 7], [1, 2, 3, 4], {"classes_txt": "0: a\n9: b\n5: c\n7: d"}),
        ([1, 9, 5, 7], [1, 9, 5, 7], {"classes_txt": "1: a\n9: b\n5: c\n7: d"}),
    ],
)
def test_strokes_have_the_classes_of_the_masks(tmp_path, mask_values, stroke_values, files):
    write_dataset(tmp_path, [np.array(mask_values, np.uint8)[MASKS[0]]], **files)
    legend = FolderDataset(tmp_path).legend
    table = read_mask_stroke_table(tmp_path)
    assert (list(table.values), table.names) == (stroke_values, legend.names)
    expected_strokes = [write_strokes(tmp_path, index, stroke_values) for index in (1, 3)]
    dataset = FolderDataset(tmp_path)
    assert dataset.legend == legend
    np.testing.assert_array_equal(stack_labels(dataset), [MASKS[0], *expected_strokes])


def test_stroke_table_adds_class_and_strokes_override_mask(tmp_path):
    write_dataset(tmp_path, MASKS[:1], classes_txt=CLASS_LIST)
    write_strokes(tmp_path, 0, [7, 7, 1, 1])
    with pytest.raises(InputError, match=r"1 is soil.*scribbles.classes\.txt"):
        FolderDataset(tmp_path)
    write_text_or_json(tmp_path / "scribbles/classes.txt", "7: fruit\n1: weed")
    dataset = FolderDataset(tmp_path)
    assert (dataset.classes, dataset.legend.values) == ([*CLASS_NAMES, "weed"], (0, 1, 2, 3, 4))
    expected = np.where(IS_STROKE, np.array([3, 3, 4, 4])[MASKS[0]], MASKS[0])
    np.testing.assert_array_equal(stack_labels(dataset), [expected])


def test_strokes_that_contradict_their_mask_need_a_table(tmp_path):
    write_dataset(tmp_path, MASKS[:1], classes_txt=CLASS_LIST)
    write_strokes(tmp_path, 0, [4, 3, 2, 1])
    with pytest.raises(InputError, match=r"100% of the stroke pixels contradict.*scribbles.classes\.txt"):
        FolderDataset(tmp_path)
    write_text_or_json(tmp_path / "scribbles/classes.txt", "\n".join(CLASS_NAMES[::-1]))
    np.testing.assert_array_equal(stack_labels(FolderDataset(tmp_path)), MASKS[:1])


def test_masks_without_zero_or_last_value_need_explicit_values(tmp_path):
    write_dataset(tmp_path, [MASKS[0].clip(max=1) + 1], classes_txt=CLASS_LIST)
    expected_strokes = write_strokes(tmp_path, 1)
    with pytest.raises(InputError, match="from 0 or from 1"):
        FolderDataset(tmp_path)
    write_text_or_json(tmp_path / "classes.txt", "1: soil\n2: leaf\n3: stem\n4: fruit")
    labels = stack_labels(FolderDataset(tmp_path))
    np.testing.assert_array_equal(labels, [MASKS[0].clip(max=1), expected_strokes])


def test_mask_options_do_not_apply_to_strokes(tmp_path):
    write_dataset(tmp_path, [MASKS[0], np.zeros_like(MASKS[0])], test_txt="p0")
    write_strokes(tmp_path, 1, [1, 2, 2, 2])
    dataset = FolderDataset(tmp_path, "train", merge=True, skip_empty=True)
    np.testing.assert_array_equal(stack_labels(dataset), [np.where(IS_STROKE, MASKS[1] > 0, UNLABELLED)])


def test_stroke_error_suggests_no_option_of_the_masks(tmp_path):
    write_strokes(write_dataset(tmp_path, MASKS[:1]), 1)
    write_text_or_json(tmp_path / "scribbles/classes.txt", "1: a\n2: b")
    with pytest.raises(InputError, match=r"no name for 3, 4; save the strokes[^=]*scribbles.classes\.txt$"):
        FolderDataset(tmp_path)


def test_stroke_file_of_another_size_is_named(tmp_path):
    save_image(np.ones((8, 8), np.uint8), write_dataset(tmp_path, MASKS[:1]) / "scribbles/p0.png")
    with pytest.raises(InputError, match=r"scribbles.p0\.png: the labels are 8×8"):
        FolderDataset(tmp_path)[0]


@pytest.mark.parametrize(
    ("names", "values", "expected"),
    [
        ("cab", (1, 2, 3), [1, 2, 0]),
        ("axc", (1, 2, 3), [0, 1, 2]),
        ("ac", (1, 3), [0, UNLABELLED, 1]),
        ("bcx", (1, 2, 3), [UNLABELLED, 0, 1]),
    ],
)
def test_classes_match_by_name_or_else_as_renamed_values(names, values, expected):
    table = match_classes(
        Legend(names=tuple("abc"), values=(1, 2, 3)), Legend(names=tuple(names), values=values)
    )
    assert table[:3].tolist() == expected
    assert table[UNLABELLED] == UNLABELLED
