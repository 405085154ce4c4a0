import pytest
import torch
from sklearn.metrics import accuracy_score, confusion_matrix, jaccard_score, precision_score

from jcas_torch import UNLABELLED
from jcas_torch.metrics import compute_precision, compute_scores, confusion


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int64])
def test_metrics_match_scikit_learn(generator, dtype):
    true_labels, predictions = torch.randint(30, (2, 40, 50), generator=generator).to(dtype)
    true_labels[:5] = UNLABELLED
    matrix = confusion(true_labels, predictions, 30)
    labelled_pair = (true_labels[5:].flatten(), predictions[5:].flatten())
    assert (matrix.numpy() == confusion_matrix(*labelled_pair)).all()
    result = compute_scores(matrix, [f"class {label}" for label in range(30)])
    assert result["accuracy"] == pytest.approx(100 * accuracy_score(*labelled_pair))
    assert result["miou"] == pytest.approx(100 * jaccard_score(*labelled_pair, average="macro"))
    assert list(result["iou"].values()) == pytest.approx(100 * jaccard_score(*labelled_pair, average=None))
    assert compute_precision(matrix).numpy() == pytest.approx(
        100 * precision_score(*labelled_pair, average=None)
    )


def test_miou_includes_only_true_or_predicted_classes():
    matrix = confusion(torch.tensor([0, 0, 1, UNLABELLED]), torch.tensor([0, 2, 1, 3]), 4)
    assert compute_scores(matrix, "abcd") == {
        "accuracy": pytest.approx(200 / 3),
        "miou": 50,
        "iou": {"a": 50, "b": 100, "c": 0},
    }
