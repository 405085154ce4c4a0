"""The JCaS random field as a layer over any model's logits."""

from collections.abc import Iterable, Iterator, Sequence
from copy import deepcopy
from itertools import repeat, starmap
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from jcas_torch.constants import MAX_CLASSES
from jcas_torch.errors import InputError
from jcas_torch.features.cache import ImageFeatures
from jcas_torch.field.graph.builder import GraphBuilder
from jcas_torch.field.graph.site_graph import SiteGraph
from jcas_torch.field.learning.graph_example import LabelledGraph
from jcas_torch.field.learning.training_graphs import TrainingImage, build_training_graphs
from jcas_torch.field.model import POTENTIAL_KINDS, FieldModel
from jcas_torch.field.potentials.bottom_up import BoxPotential, PotentialSum
from jcas_torch.field.score_kind import ScoreKind, check_score_kind, infer_common_kind
from jcas_torch.field.settings import FieldSettings
from jcas_torch.field.solver.workers import EnergyMinimiser
from jcas_torch.preprocessing.scaled_image import ScaledImage
from jcas_torch.preprocessing.validation import (
    Detections,
    check_batch,
    describe_value,
    validate_boxes,
    validate_image,
    validate_logits,
    validate_mask,
)
from jcas_torch.runtime.distributed import SINGLE_PROCESS, DistributedContext
from jcas_torch.runtime.precision import Float32Module, use_full_precision
from jcas_torch.runtime.scheduler import WorkEstimate, parallel_map
from jcas_torch.runtime.transfers import copy_to_device, read_buffer
from jcas_torch.utils.sequences import LazySequence

TensorBatch = Sequence[Tensor] | Tensor
"""A batched tensor, or a sequence of tensors whose sizes may differ."""


class FieldInference:
    """Labels the images of one stream. It may be called from any of the stream's threads."""

    def __init__(self, builder: GraphBuilder, model: FieldModel, stages: Sequence[str]) -> None:
        stage_weights = model.get_stage_weights()
        if unknown_stages := [stage for stage in stages if stage not in stage_weights]:
            raise InputError(
                f"stages: this field has {', '.join(stage_weights)}, but not {unknown_stages[0]!r}"
            )
        self.builder, self.num_classes, self.minimiser = builder, model.num_classes, EnergyMinimiser()
        # The box potential has the same weight as the unary term.
        self.potentials = PotentialSum([*model.get_potentials().components, BoxPotential()])
        self.weights = {stage: np.append(stage_weights[stage], stage_weights[stage][0]) for stage in stages}
        self.inputs = {
            kind
            for potential, block in self.potentials.iter_blocks()
            if any(weights[block].any() for weights in self.weights.values())
            for kind in potential.inputs
        }

    def __call__(
        self,
        features: ImageFeatures,
        logits: Tensor,
        fixed: Tensor | None = None,
        boxes: Detections | None = None,
    ) -> dict[str, Tensor]:
        """Return H×W labels by stage, on the device of the L×H×W `logits`."""
        graph, sites = self.builder(
            features,
            validate_logits(logits, features.size, self.num_classes),
            self.inputs,
            fixed=None if fixed is None else validate_mask("fixed", fixed, features.size, self.num_classes),
            boxes=None if boxes is None else validate_boxes(boxes, self.num_classes),
        )
        return self.label_graph(graph, sites, logits.device)

    def label_graph(self, graph: SiteGraph, sites: np.ndarray, device: torch.device) -> dict[str, Tensor]:
        """Return H×W labels by stage on `device`, for a `graph` with at least the group kinds in `inputs`."""
        site_labels = {
            stage: self.minimiser(self.potentials.build_energy(graph, weights))
            for stage, weights in self.weights.items()
        }
        return {
            stage: copy_to_device(labels.take(sites), device).long() for stage, labels in site_labels.items()
        }


class RandomField(Float32Module):
    """Converts B×C×H×W images and their B×L×H×W logits into B×H×W labels.

    Logits at a lower resolution are upsampled to the image size. For two classes they may have one
    channel: the logit of class 1, as passed to a sigmoid.

    Until it is fitted, it expects images in [0, 1] and logits in nats, and applies weak smoothing.

    Example:
        >>> import torch
        >>> from jcas_torch import UNLABELLED, FolderDataset, RandomField
        >>> data = FolderDataset("my_data")
        >>> images, masks = (tensor[None] for tensor in data[0])
        >>> network = torch.nn.Conv2d(3, len(data.classes), 4, stride=4)  # It stands in for yours.
        >>> logits = network(images).detach()
        >>> field = RandomField(len(data.classes)).fit(images, logits, masks)
        >>> field(images, logits).shape == masks.shape
        True
    """

    @use_full_precision()
    def __init__(self, num_classes: int, settings: FieldSettings = FieldSettings()) -> None:  # noqa: B008
        super().__init__()
        if not isinstance(num_classes, int | np.integer) or not 1 <= num_classes <= MAX_CLASSES:
            raise InputError(f"num_classes: expected 1 to {MAX_CLASSES}, not {num_classes!r}")
        self.num_classes, self.settings = int(num_classes), settings
        self.builder = GraphBuilder(settings)
        self.model = FieldModel(self.num_classes, settings)

    @property
    def strengths(self) -> dict[str, float]:
        """The multiplier that validation chose for each kind of potential. Zero disables the potential."""
        # An older model file has no strength for the kinds added since, and does not use those kinds.
        stored_strengths = dict(zip(POTENTIAL_KINDS, self.model.strengths.tolist(), strict=False))
        return {
            potential.name: stored_strengths[potential.name]
            for potential in self.model.get_potentials().components[1:]
        }

    @use_full_precision()
    def fit(self, images: TensorBatch, logits: TensorBatch, masks: TensorBatch, seed: int = 0) -> Self:
        """Learn from batches, or from sequences of C×H×W, L×H×W and H×W tensors that are read on demand.

        The logits may have any scale. They are best taken from a model that did not train on these images.
        A field that is fitted on logits rejects probabilities, and the reverse.

        Example:
            >>> field = field.fit([images[0]], [logits[0]], [masks[0]], seed=1)
        """
        # Only training needs OpenCV.
        from jcas_torch.model_selection.near_duplicates import ImageFingerprint, group_duplicates

        check_batch(images=images, logits=logits, masks=masks)
        # Fit a new instance, so that an error or an interruption leaves `self` unchanged.
        field = RandomField(self.num_classes, self.settings).to(self.builder.device)
        fingerprints = []

        def fingerprint_images() -> Iterator[Tensor]:
            """Yield each image and record its fingerprint, so that one read serves both purposes."""
            for image in images:
                yield (pixels := validate_image(image).float())
                fingerprints.append(ImageFingerprint.from_image(pixels))

        field.builder.intensity.fit(fingerprint_images())
        field.builder.score_kind.fill_(infer_common_kind(logits))
        groups = group_duplicates(fingerprints)

        def make_training_image(
            image: Tensor, image_logits: Tensor, mask: Tensor, group_id: int
        ) -> TrainingImage:
            features = field._make_features(image)
            ground_truth = validate_mask("masks", mask, features.size, self.num_classes)
            return TrainingImage(
                features,
                lambda _: field._prepare_logits(image_logits, features.size),
                ground_truth,
                group_id,
            )

        field.fit_features(LazySequence(make_training_image, images, logits, masks, groups.group_ids), seed)  # type: ignore[arg-type]
        self.load_state_dict(field.state_dict())
        self.zero_grad()
        return self

    def fit_features(
        self,
        images: Sequence[TrainingImage],
        seed: int,
        ranks: DistributedContext = SINGLE_PROCESS,
        from_folds: bool = False,
        top_down: bool = True,
    ) -> None:
        """Fit as `fit` does, on `images` whose features are shared with a unary.

        `from_folds` means that the logits come from cross-validation models, not from the final model.
        If `top_down` is false, no interest points are detected, so the field has no top-down potentials.
        """
        # The graphs need the inputs that the potentials will have if there are interest points.
        inputs = self.model.get_potentials(point_count=1 if top_down else 0).inputs
        graphs = build_training_graphs(self.builder, images, inputs, self.num_classes, seed, ranks)
        point_count, rng = self.builder.words.points.item(), np.random.default_rng(seed)
        self.model.fit(graphs, point_count, rng, ranks, from_folds)
        ranks.broadcast_state(self)

    def forward(
        self,
        images: TensorBatch,
        logits: TensorBatch,
        fixed: TensorBatch | None = None,
        boxes: Sequence[Detections] | None = None,
    ) -> Tensor:
        """Return B×H×W int64 labels on the logits' device.

        `fixed` is B×H×W: each pixel's label where the caller knows it, and UNLABELLED elsewhere.
        `boxes` holds a detector's output for each image, with labels among this field's classes.

        Example:
            >>> fixed = torch.full_like(masks, UNLABELLED)
            >>> fixed[0, 5, 5] = 1
            >>> field(images, logits, fixed=fixed)[0, 5, 5]
            tensor(1)
        """
        check_batch(images=images, logits=logits, fixed=fixed, boxes=boxes)
        optional_inputs = (
            repeat(None) if optional_input is None else optional_input for optional_input in (fixed, boxes)
        )
        pairs = zip(images, logits, *optional_inputs, strict=False)
        labels = [stage_labels["full"] for stage_labels in self._stream_labels(pairs, ["full"])]
        if any(image_labels.shape != labels[0].shape for image_labels in labels):
            raise InputError(
                "images: sizes differ within the batch; pass them one at a time, or use `stream`"
            )
        return torch.stack(labels)

    def stream(
        self, pairs: Iterable[tuple[Any, ...]], stages: Sequence[str] = ("full",)
    ) -> Iterator[dict[str, Tensor]]:
        """For each (image, logits), yield H×W labels by stage: `bottom_up`, `separate` or `full`.

        Results are in input order, and `pairs` is read only a few items ahead. A tuple may also hold the
        image's `fixed` and `boxes`. The stage `without_<kind>` disables one of the kinds in `strengths`.

        Example:
            >>> labels = [result["full"] for result in field.stream(zip(images, logits))]
        """
        # Copy each item: it is used after later ones are read, when the caller may have reused its buffers.
        return self._stream_labels((tuple(map(_copy_value, pair)) for pair in pairs), stages)

    def make_inference(self, stages: Sequence[str]) -> FieldInference:
        """Return a callable that labels image features for `stages`, with a copy of the current weights."""
        return FieldInference(self.builder, self.model, stages)

    def hinge_loss(self, images: TensorBatch, logits: TensorBatch, masks: TensorBatch) -> Tensor:
        """Return the batch's mean structured hinge (eq. 19), differentiable in `logits` and the weights.

        `parameters()` may be passed to an optimiser. A weight that becomes negative is treated as zero.

        Example:
            >>> field.hinge_loss(images, network(images), masks).backward()
            >>> network.weight.grad is None
            False
        """
        check_batch(images=images, logits=logits, masks=masks)
        losses, inputs = [], self.model.get_potentials().inputs
        for image, image_logits, mask in zip(images, logits, masks, strict=True):
            with use_full_precision():
                features = self._make_features(image)
                ground_truth = validate_mask("masks", mask, features.size, self.num_classes)
            image_logits = self._prepare_logits(image_logits, features.size)
            with use_full_precision():
                cpu_logits = validate_logits(image_logits, features.size, self.num_classes)
                graph, sites = self.builder(features, cpu_logits, inputs, ground_truth=ground_truth)
            labelled_graph = LabelledGraph.from_mask(graph, sites, ground_truth.numpy())
            calibrated_logits = image_logits / self.builder.temperature.item()
            losses.append(self.model.compute_hinge_loss(labelled_graph, sites, calibrated_logits))
        return torch.stack(losses).mean()

    def _stream_labels(
        self, pairs: Iterable[tuple[Any, ...]], stages: Sequence[str]
    ) -> Iterator[dict[str, Tensor]]:
        inference = self.make_inference(stages)

        def label_image(image: Tensor, logits: Tensor, *optional_inputs: Any) -> dict[str, Tensor]:
            features = self._make_features(image)
            return inference(features, self._prepare_logits(logits, features.size), *optional_inputs)

        def estimate_work(pair: tuple[Any, ...]) -> WorkEstimate:
            return WorkEstimate(validate_image(pair[0]).shape[1:], self.num_classes, len(pair[0]))

        yield from parallel_map(
            lambda batch: list(starmap(label_image, batch)), pairs, estimate_work, self.builder.device
        )

    def _prepare_logits(self, logits: Tensor, size: Sequence[int]) -> Tensor:
        score_kind = ScoreKind(read_buffer(self.builder.score_kind))
        check_score_kind(logits, score_kind)
        return expand_logits(
            logits, size, self.num_classes, threshold=0.5 if score_kind == ScoreKind.PROBABILITIES else 0
        )

    def _make_features(self, image: Tensor) -> ImageFeatures:
        self.builder.intensity.check_image(image := validate_image(image).float())
        return ImageFeatures(ScaledImage(image, self.builder.intensity))


def _copy_value(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.detach().clone()
    return (
        {key: _copy_value(item) for key, item in value.items()}
        if isinstance(value, dict)
        else deepcopy(value)
    )


def expand_logits(logits: Tensor, size: Sequence[int], num_classes: int, threshold: float = 0) -> Tensor:
    """Return one image's logits as L×H×W float32, on their device. The conversion is differentiable.

    A single channel favours class 1 where it exceeds `threshold`.
    """
    channel_counts = (1, 2) if num_classes == 2 else (num_classes,)
    if (
        not isinstance(logits, Tensor)
        or logits.ndim != 3
        or len(logits) not in channel_counts
        or not _is_compatible_grid(logits.shape[1:], size)
    ):
        shape = "×".join(map(str, (num_classes, *size)))
        raise InputError(
            f"logits: expected {shape} for {num_classes} classes and this image, "
            f"or a lower resolution, not {describe_value(logits)}"
        )
    logits = logits.float()
    if len(logits) < num_classes:
        logits = torch.cat([torch.full_like(logits, threshold), logits])
    return logits if logits.shape[1:] == tuple(size) else _upsample_logits(logits, size)


def _is_compatible_grid(grid_size: Sequence[int], size: Sequence[int]) -> bool:
    """Return whether `grid_size` is no larger than `size` and does not have the opposite orientation.

    A network may resize an image to a square, but a portrait grid for a landscape image is transposed.
    """
    (rows, columns), (height, width) = grid_size, size
    return 0 < rows <= height and 0 < columns <= width and (rows - columns) * (height - width) >= 0


def _upsample_logits(logits: Tensor, size: Sequence[int]) -> Tensor:
    # Interpolating −∞ gives NaN, so a label is excluded wherever the nearest cell excludes it.
    is_excluded = logits.isneginf()
    min_logit = logits.detach().masked_fill(is_excluded, torch.inf).amin()
    interpolated = F.interpolate(
        torch.where(is_excluded, min_logit, logits)[None], tuple(size), mode="bilinear"
    )
    nearest = F.interpolate(is_excluded[None].byte(), tuple(size), mode="nearest-exact")
    return interpolated[0].masked_fill(nearest[0].bool(), -torch.inf)
