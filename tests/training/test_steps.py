from unittest.mock import patch

import pytest
import torch

from jcas_torch import UNLABELLED
from jcas_torch.field.graph.builder import GraphBuilder
from jcas_torch.runtime.memory import MemoryQuota
from jcas_torch.runtime.threads import use_single_thread
from tests.scenes import make_labelled_images, make_small_segmenter

MASK_PAIRS = make_labelled_images(range(3))
SCRIBBLE_PAIRS = [
    (image, mask.masked_fill(torch.arange(mask.shape[1]) % 8 > 0, UNLABELLED)) for image, mask in MASK_PAIRS
]


@pytest.mark.parametrize("data", [MASK_PAIRS, SCRIBBLE_PAIRS], ids=["masks", "scribbles"])
def test_calibration_reuses_graphs_within_quota_with_equal_result(data):
    model, results = make_small_segmenter(), []
    out_of_fold = model.fit_unary(model.prepare_training_examples(data), 0)
    for quota_bytes in 0, 1 << 30:
        for example in out_of_fold.examples:
            example.features.memory_quota = MemoryQuota(quota_bytes)
        with patch.object(
            GraphBuilder, "forward", autospec=True, side_effect=GraphBuilder.forward
        ) as forward:
            model.fit_field(out_of_fold, 0)
        results.append((forward.call_count, model.confidence.terms.tolist()))
    assert results[0][0] == 2 * results[1][0] == 2 * len(data)
    assert results[0][1] == results[1][1]
    assert ("words" in model.field.strengths) == (data is MASK_PAIRS)


@pytest.mark.usefixtures("three_threads")
def test_model_from_scribbles_is_independent_of_thread_count():
    with use_single_thread(limit_kernels=True):
        expected = make_small_segmenter().fit(SCRIBBLE_PAIRS).state_dict()
    torch.testing.assert_close(make_small_segmenter().fit(SCRIBBLE_PAIRS).state_dict(), expected)
