"""Decoding of reference masks whose values differ from the model's."""

import numpy as np
import pytest

from jcas_torch import InputError
from jcas_torch.data.ground_truth import GroundTruth
from jcas_torch.data.masks.options import MaskOptions
from jcas_torch.io.legend import Legend
from tests.data.builders import BINARY_MASKS, MASKS, write_dataset, write_text_or_json

STROKE_LEGEND = Legend(names=("background", "nucleus"), values=(1, 2))


def compute_accuracy(root, legend, predicted_labels, directory="masks", **options):
    path = root / "images/p0.png"
    ground_truth = GroundTruth(
        root / directory, [path], path.parent, legend, root / "model", MaskOptions(**options)
    )
    matrix = sum(region.confusion for region in ground_truth.iter_regions(path, predicted_labels))
    ground_truth.check_class_order(matrix)
    return float(matrix.trace() / matrix.sum())


@pytest.mark.parametrize(
    ("names", "model_values", "mask_values", "directory"),
    [
        (["background", "nucleus"], [1, 2], [0, 1], "masks"),
        (["background", "nucleus"], [1, 2], [1, 2], "masks"),
        (["background", "nucleus"], [1, 2], [0, 255], "masks"),
        (["background", "nucleus"], [1, 2], [(0, 0, 0), (255, 0, 0)], "masks"),
        (["nucleus", "Background"], [1, 2], [1, 0], "masks"),
        (["background", "nucleus"], [0, 255], [0, 1], "masks"),
        (["background", "nucleus"], [0, 1], [1, 2], "masks"),
        (["a", "b", "c"], [1, 2, 3], [0, 1], "masks"),
        (["a", "b", "c"], [0, 1, 2], [1, 2], "scribbles"),
    ],
)
def test_masks_are_matched_to_model_classes(tmp_path, names, model_values, mask_values, directory):
    mask = np.array(mask_values, np.uint8)[BINARY_MASKS[0]]
    write_dataset(tmp_path, [mask], directory + "/p{}.png", classes_txt="\n".join(names))
    assert (
        compute_accuracy(tmp_path, Legend(names=names, values=model_values), BINARY_MASKS[0], directory) == 1
    )


@pytest.mark.parametrize("table_name", ["masks/classes.txt", "classes.txt"])
def test_reversed_class_order_is_rejected_until_a_table_states_it(tmp_path, table_name):
    legend = Legend(names=("cell", "medium"), values=(1, 2))
    write_dataset(tmp_path, BINARY_MASKS[:1])
    with pytest.raises(InputError, match=r"if 0 is cell, 1 is medium, then only 0%.*masks.classes\.txt"):
        compute_accuracy(tmp_path, legend, 1 - BINARY_MASKS[0])
    write_text_or_json(tmp_path / table_name, "0: medium\n1: cell")
    assert compute_accuracy(tmp_path, legend, 1 - BINARY_MASKS[0]) == 1


@pytest.mark.parametrize(("first_value", "unlabelled_value"), [(0, 11), (1, 0)])
def test_advised_unlabelled_option_gives_correct_scores(tmp_path, first_value, unlabelled_value):
    mask = BINARY_MASKS[0] + first_value
    mask[:4] = unlabelled_value
    write_dataset(tmp_path, [mask])
    with pytest.raises(InputError, match=rf"dataset\.unlabelled=\[{unlabelled_value}\]"):
        compute_accuracy(tmp_path, STROKE_LEGEND, BINARY_MASKS[0])
    assert compute_accuracy(tmp_path, STROKE_LEGEND, BINARY_MASKS[0], unlabelled=[unlabelled_value]) == 1


def test_advised_merge_option_scores_object_ids(tmp_path):
    write_dataset(tmp_path, MASKS[:1])
    with pytest.raises(InputError, match=r"dataset\.merge=true"):
        compute_accuracy(tmp_path, STROKE_LEGEND, BINARY_MASKS[0])
    assert compute_accuracy(tmp_path, STROKE_LEGEND, BINARY_MASKS[0], merge=True) == 1


def test_mask_table_with_unknown_class_lists_model_classes(tmp_path):
    write_text_or_json(write_dataset(tmp_path, BINARY_MASKS[:1]) / "masks/classes.txt", "background\ncell")
    with pytest.raises(InputError, match=r"names cell, but .* are background, nucleus"):
        compute_accuracy(tmp_path, STROKE_LEGEND, BINARY_MASKS[0])
