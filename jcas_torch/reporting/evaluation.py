"""Evaluation of a model's stages on labelled images, including the ablation of each potential."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from jcas_torch.constants import MIN_DENSE_COVERAGE
from jcas_torch.data.dataset import SegmentationDataset
from jcas_torch.field.model import get_ablation_stage
from jcas_torch.geometry import FULL_IMAGE_BOX, subsample_pixels
from jcas_torch.inference.predictor import PredictionRequest
from jcas_torch.inference.volume import SliceRequestFactory
from jcas_torch.metrics import compute_gain_lower_bound, compute_scores, confusion
from jcas_torch.model_selection.cross_validation import OutOfFoldModels
from jcas_torch.reporting.sampling import LabelledCrop
from jcas_torch.runtime.distributed import SINGLE_PROCESS, DistributedContext
from jcas_torch.runtime.memory import TrainingMemoryBudget
from jcas_torch.segmenter import Segmenter
from jcas_torch.training.out_of_fold import build_held_out_requests
from jcas_torch.unary.base import Unary
from jcas_torch.utils.filesystem import add_path_to_errors
from jcas_torch.utils.progress import track_progress
from jcas_torch.utils.sequences import LazySequence

DEFAULT_STAGES = ("unary", "bottom_up", "full")

BUDGET_BYTES_PER_STORED_PIXEL = 512
"""Converts the image memory budget to a case's pixel limit: about 20 cases, of 25 bytes per pixel each."""

MIN_STORED_PIXEL_LIMIT = 1 << 17

MIN_COST_PIXELS = 110_000
"""Minimum cost of an image: a smaller image has as many superpixels as one with this many pixels."""

NON_SLIC_COST_FACTOR = 3
"""Cost multiplier per pixel if the field's sites are not SLIC superpixels."""


@dataclass(frozen=True)
class Evaluation:
    confusions: dict[str, Tensor]
    """For each stage, images×L×L."""
    classes: Sequence[str]
    dense_indices: Sequence[int] = ()
    """The indices of the images that have full masks, not scribbles. It is empty for out-of-fold examples."""
    unscored_labels: Sequence[int] = ()
    """The classes that cross-validation cannot score. Their rows in `confusions` are zero."""

    @classmethod
    def from_dataset(
        cls,
        model: Segmenter,
        dataset: SegmentationDataset,
        stages: Sequence[str] = DEFAULT_STAGES,
        ranks: DistributedContext = SINGLE_PROCESS,
    ) -> Self:
        """Evaluate `stages` on `dataset`, segmented as infer.py would segment it."""
        prepare_request = SliceRequestFactory(model.prepare_request)

        def read_request(index: int) -> PredictionRequest:
            (image, mask), sample = dataset[index], dataset.samples[index]
            with add_path_to_errors(sample.image_path):
                request = prepare_request(image, sample.style, sample.image_stats.metadata)
            return request._replace(context=mask.byte())

        confusions, pixel_counts = _compute_confusions(model, read_request, len(dataset), stages, ranks)
        is_dense = confusions[0].sum((1, 2)) >= MIN_DENSE_COVERAGE * pixel_counts
        return cls(
            dict(zip(stages, confusions, strict=True)), model.classes, is_dense.nonzero()[:, 0].tolist()
        )

    @classmethod
    def from_held_out(
        cls, model: Segmenter, out_of_fold: OutOfFoldModels[Unary], stages: Sequence[str] = DEFAULT_STAGES
    ) -> tuple[Self, list[int]]:
        """Evaluate the out-of-fold examples. Also return the source image index of each confusion matrix."""
        requests, examples = build_held_out_requests(out_of_fold), out_of_fold.examples
        tile_confusions, _ = _compute_confusions(
            model,
            lambda index: requests[examples[index]]._replace(context=examples[index].mask.byte()),
            len(examples),
            stages,
            examples.ranks,
        )
        image_indices, rows = torch.tensor([example.image_index for example in examples]).unique(
            return_inverse=True
        )
        confusions = torch.zeros_like(tile_confusions[:, : len(image_indices)]).index_add_(
            1, rows, tile_confusions
        )
        unscored_labels = _find_single_fold_classes(out_of_fold)
        confusions[:, :, unscored_labels] = 0
        stage_confusions = dict(zip(stages, confusions, strict=True))
        return cls(stage_confusions, model.classes, unscored_labels=unscored_labels), image_indices.tolist()

    def compute_scores(self, stages: Sequence[str] = ()) -> dict[str, dict[str, Any]]:
        """Return this split's entry in metrics.json for `stages`, or for all stages if it is empty."""
        return {
            name: compute_scores(self.confusions[name].sum(0), self.classes, self.unscored_labels)
            for name in stages or self.confusions
        }


def _find_single_fold_classes(out_of_fold: OutOfFoldModels[Unary]) -> list[int]:
    """Return the classes whose labels are all in one fold, whose model has therefore not seen them."""
    examples_by_model = defaultdict(list)
    for example in out_of_fold.examples:
        examples_by_model[out_of_fold.models[example]].append(example)
    if len(examples_by_model) == 1:
        return []
    fold_counts = torch.stack(
        [
            out_of_fold.examples.make_subset(fold).class_pixel_counts.any(0)
            for fold in examples_by_model.values()
        ]
    ).sum(0)
    return (fold_counts == 1).nonzero()[:, 0].tolist()


def _compute_confusions(
    model: Segmenter,
    read_request: Callable[[int], PredictionRequest],
    request_count: int,
    stages: Sequence[str],
    ranks: DistributedContext,
) -> tuple[Tensor, Tensor]:
    """Return stages×requests×L×L confusion matrices, and the pixel count of each request.

    The `context` of each request is its mask.
    """

    def stream_confusions(indices: Sequence[int]) -> Iterator[tuple[Tensor, int]]:
        for prediction in model.stream_predictions(map(read_request, indices), stages):
            mask = prediction.context
            matrices = [confusion(mask, labels, len(model.classes)) for labels in prediction.labels.values()]
            yield torch.stack(matrices), mask.numel()

    results = ranks.map_items(stream_confusions, range(request_count))
    matrices, pixel_counts = zip(*track_progress(results, "Scoring", request_count), strict=True)
    return torch.stack(matrices, 1), torch.tensor(pixel_counts)


class AblationCase(NamedTuple):
    name: str
    image: Tensor
    """C×H×W in [0, 1]."""
    mask: Tensor
    labels: dict[str, Tensor]
    """H×W labels by stage: `full`, and `without_<kind>` for each enabled kind."""
    is_whole_image: bool
    """False for one tile of a large image."""
    cost: int


class PotentialContribution(NamedTuple):
    """The mIoU points that are lost when one kind of potential is disabled."""

    miou_loss: float
    standard_error: float
    """Standard error over images; zero if there is only one image."""


def segment_dataset(model: Segmenter, dataset: SegmentationDataset) -> Sequence[AblationCase]:
    """Return the images of `dataset`, segmented lazily as infer.py would segment them."""

    def make_case(index: int) -> AblationCase:
        crop = LabelledCrop.from_dataset(model, dataset, index)
        case = _segment_case(
            model, crop.name, PredictionRequest(crop.features, model.unary), crop.image, crop.mask
        )
        return case._replace(image=model.scale(case.image))

    return LazySequence(make_case, range(len(dataset)))


def segment_held_out_images(
    model: Segmenter, stems: Sequence[str], image_indices: Sequence[int], out_of_fold: OutOfFoldModels[Unary]
) -> Sequence[AblationCase]:
    """Return the training images at `image_indices`, segmented lazily from their out-of-fold logits."""

    def make_case(index: int) -> AblationCase:
        tiles = (example for example in out_of_fold.examples if example.image_index == index)
        example = max(tiles, key=lambda tile: int(tile.class_pixel_counts.sum()))
        request = build_held_out_requests(out_of_fold)[example]
        return _segment_case(model, stems[index], request, example.features.pixels, example.mask)

    return LazySequence(make_case, image_indices)


def _segment_case(
    model: Segmenter, name: str, request: PredictionRequest, image: Tensor, mask: Tensor
) -> AblationCase:
    """Predict every stage of `request`. A case over its part of the memory budget is subsampled."""
    (prediction,) = model.stream_predictions([request], ["full", *_get_ablation_stages(model).values()])
    budget = TrainingMemoryBudget.from_gib(model.settings.memory)
    max_pixels = max(MIN_STORED_PIXEL_LIMIT, int(budget.image_bytes / BUDGET_BYTES_PER_STORED_PIXEL))

    def subsample_maps(maps: Tensor) -> Tensor:
        return subsample_pixels(maps, max_pixels).contiguous()

    cost_factor = 1 if model.settings.field.sites == "slic" else NON_SLIC_COST_FACTOR
    return AblationCase(
        name,
        subsample_maps(image),
        subsample_maps(mask).byte(),
        {stage: subsample_maps(labels) for stage, labels in prediction.labels.items()},
        request.features.crop_box == FULL_IMAGE_BOX,
        max(MIN_COST_PIXELS, cost_factor * math.prod(request.features.size)),
    )


def compute_contributions(
    model: Segmenter, cases: Sequence[AblationCase]
) -> dict[str, PotentialContribution]:
    """Compute the contribution of each enabled potential, over the classes in the masks of `cases`."""

    def compute_confusions(stage: str) -> np.ndarray:
        return np.stack([confusion(case.mask, case.labels[stage], len(model.classes)) for case in cases])

    def compute_contribution(ablated_confusions: np.ndarray) -> PotentialContribution:
        miou_loss = compute_gain_lower_bound(full_confusions, ablated_confusions, margin=0)
        return PotentialContribution(
            miou_loss, miou_loss - compute_gain_lower_bound(full_confusions, ablated_confusions, margin=1)
        )

    full_confusions = compute_confusions("full")
    return {
        kind: compute_contribution(compute_confusions(stage))
        for kind, stage in _get_ablation_stages(model).items()
    }


def _get_ablation_stages(model: Segmenter) -> dict[str, str]:
    return {kind: get_ablation_stage(kind) for kind, strength in model.field.strengths.items() if strength}
