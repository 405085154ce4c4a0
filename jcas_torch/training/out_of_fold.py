"""Out-of-fold unaries: their prediction requests, and their serialisation for resuming a run."""

import math
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from jcas_torch.features.examples import ExampleSet, TrainingExample
from jcas_torch.inference.predictor import PredictionRequest
from jcas_torch.model_selection.cross_validation import OutOfFoldModels
from jcas_torch.runtime.memory import compute_max_cached_logits
from jcas_torch.unary.base import Unary


def build_held_out_requests(out_of_fold: OutOfFoldModels[Unary]) -> dict[TrainingExample, PredictionRequest]:
    """Return a request for each held-out example, with the unary that was not trained on it."""
    example_requests, logit_count = {}, 0
    max_logit_count = compute_max_cached_logits(out_of_fold.examples.memory_limit_bytes)
    for example, unary in out_of_fold.models.items():
        logit_count += out_of_fold.examples.num_classes * math.prod(example.features.size)
        example_requests[example] = PredictionRequest(
            example.features, unary, cache_logits=logit_count <= max_logit_count
        )
    return example_requests


def serialize_fold_models(
    out_of_fold: OutOfFoldModels[Unary], examples: ExampleSet
) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Serialise `out_of_fold` to a JSON-compatible header and named tensors."""
    unary_indices = {
        unary: unary_index for unary_index, unary in enumerate(dict.fromkeys(out_of_fold.models.values()))
    }
    example_indices = {example: index for index, example in enumerate(examples)}
    index_pairs = [
        (example_indices[example], unary_indices[unary]) for example, unary in out_of_fold.models.items()
    ]
    header = {"held": index_pairs, "unseen": out_of_fold.is_out_of_sample}
    return header, nn.ModuleList(unary_indices).state_dict()


def deserialize_fold_models(
    header: dict[str, Any], tensors: dict[str, Tensor], examples: ExampleSet, build_unary: Callable[[], Unary]
) -> OutOfFoldModels[Unary]:
    """Restore the result of `serialize_fold_models`, creating each unary with `build_unary`."""
    unaries = [build_unary().to(examples.device) for _ in {unary_index for _, unary_index in header["held"]}]
    nn.ModuleList(unaries).load_state_dict(tensors)
    models = {examples[example_index]: unaries[unary_index] for example_index, unary_index in header["held"]}
    return OutOfFoldModels(examples.make_subset(models), models, header["unseen"])
