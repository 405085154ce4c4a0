"""Construction of the site graph from an image's features and logits."""

import math
from collections.abc import Collection, Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from scipy import sparse
from torch import Tensor, nn

from jcas_torch.constants import UNLABELLED
from jcas_torch.features.cache import ImageFeatures
from jcas_torch.features.color import to_lab
from jcas_torch.features.interest_points import DETECTORS
from jcas_torch.features.superpixels.quickshift import segment_quickshift
from jcas_torch.features.superpixels.slic import Slic
from jcas_torch.features.visual_words.codebook import Codebook
from jcas_torch.field.graph.appearance import compute_appearance_ratios
from jcas_torch.field.graph.class_widths import ClassWidths
from jcas_torch.field.graph.edges import SegmentedImage, link_sites
from jcas_torch.field.graph.protection import (
    compute_min_mean_margins,
    compute_min_object_areas,
    find_protected_pixels,
)
from jcas_torch.field.graph.site_graph import SiteGraph
from jcas_torch.field.graph.sites import (
    FREE_LABEL,
    find_best_labels,
    merge_fixed_segments,
    pool_costs,
    split_superpixels,
)
from jcas_torch.field.score_kind import ScoreKind
from jcas_torch.field.settings import FieldSettings
from jcas_torch.field.solver.energy import CsrMatrix
from jcas_torch.model_selection.calibration import (
    MAX_UNARY_COST_NATS,
    fit_temperature,
    sample_labelled_logits,
)
from jcas_torch.preprocessing.intensity import IntensityScale
from jcas_torch.runtime.transfers import read_buffer
from jcas_torch.serialization.module import ResizableModule, StateChecks

MAX_HINGE_COST_NATS = 1e4
"""Cost clamp of the hinge loss. It is so high that confidently wrong logits still receive a gradient."""

NOMINAL_SITES_PER_IMAGE = 500
"""With `by_area=False`, each site counts as a typical image's area divided by this number."""

MIN_COMPETING_LABELS, MAX_COMPETING_LABELS = 1 / 4, 4
"""Bounds of `GraphBuilder.rivals`, and so of the superpixels' size."""

POINT_GROUPS = frozenset({"points", "words", "colours"})
"""The group kinds that count interest points: in total, per SIFT word, and per colour word."""

MAX_CODEBOOK_POINTS = 10_000
"""Maximum number of descriptors used to fit a codebook."""

COLOUR_PATCH_SIZE = 5
"""A point's colour is the mean over a square patch of this size."""


class GraphBuilder(ResizableModule):
    """Builds site graphs, and holds the state fitted before the weights: temperature, area and codebooks."""

    ADDED_BUFFERS: ClassVar = {"min_mean_margins": (), "appearance_weight": 0.0}

    def __init__(self, settings: FieldSettings) -> None:
        super().__init__()
        self.settings, self.words = settings, InterestPoints(settings)
        self.intensity = IntensityScale()
        """Scales the raw tensors passed to `RandomField`. A `Segmenter` passes scaled features instead."""
        self.temperature: Tensor = nn.Buffer(torch.tensor(1.0))
        self.area: Tensor = nn.Buffer(torch.tensor(0.0))
        """Median pixel count of the training images. Until fitted it is 0, and each image uses its own."""
        self.rivals: Tensor = nn.Buffer(torch.tensor(1.0))
        """Mean number of other labels within `settings.margin` of a pixel's best label."""
        self.prices: Tensor = nn.Buffer(torch.empty(0))
        """Per-class multiplier of the pairwise weights. If empty, the multiplier is 1 for every class."""
        self.min_object_areas: Tensor = nn.Buffer(torch.empty(0))
        """Per-class area in pixels from which a region is protected. If empty, no region is."""
        self.min_mean_margins: Tensor = nn.Buffer(torch.empty(0))
        """Per-class mean margin in nats from which a region is protected. If empty, it is 0."""
        self.appearance_weight: Tensor = nn.Buffer(torch.tensor(0.0))
        """Multiplier of the local appearance term, which is added to the logits in nats."""
        self.score_kind: Tensor = nn.Buffer(torch.tensor(int(ScoreKind.UNKNOWN)))
        """The `ScoreKind` of the tensors passed to `RandomField.fit`."""
        self.register_load_state_dict_pre_hook(_add_missing_buffers)

    @property
    def device(self) -> torch.device:
        return self.area.device

    @property
    def period(self) -> int:
        """Spacing of the SLIC seed grid in pixels, or 1 if the sites are not SLIC superpixels."""
        return self._make_site_slic(read_buffer(self.area)).size if self.settings.sites == "slic" else 1

    def fit(self, sample: Sequence[tuple[Tensor, Tensor]], generator: torch.Generator) -> None:
        """Fit this module's direct buffers on a `sample` of valid (logits, mask) pairs."""
        masks = [mask for _, mask in sample]
        predictions = [logits.max(0).indices.byte() for logits, _ in sample]
        self.temperature.fill_(
            fit_temperature(*sample_labelled_logits(_drop_undetected_classes(sample, predictions), generator))
        )
        self.area.fill_(np.median([mask.numel() for mask in masks]))
        num_classes = len(sample[0][0])
        class_widths = ClassWidths(predictions, masks, num_classes)
        if self.settings.by_width:
            self.prices = class_widths.compute_pairwise_scales(read_buffer(self.area)).to(self.device)
        if self.settings.margin:
            self.min_object_areas = compute_min_object_areas(masks, class_widths.widths).to(self.device)
            self.min_mean_margins = compute_min_mean_margins(masks, num_classes).to(self.device)
        logit_margin = (self.settings.margin or math.inf) * read_buffer(self.temperature)
        candidate_counts = [
            (logits >= logits.amax(0) - logit_margin).count_nonzero().item() / mask.numel()
            for logits, mask in sample
        ]
        self.rivals.fill_(np.clip(np.mean(candidate_counts) - 1, MIN_COMPETING_LABELS, MAX_COMPETING_LABELS))

    def forward(
        self,
        features: ImageFeatures,
        logits: Tensor,
        inputs: Collection[str],
        *,
        fixed: Tensor | None = None,
        boxes: tuple[Tensor, Tensor] | None = None,
        ground_truth: Tensor | None = None,
    ) -> tuple[SiteGraph, np.ndarray]:
        """Return one image's graph and its H×W map of site indices.

        The tensors must come from the `validate_` functions. The graph includes the group kinds in `inputs`.

        Superpixels are split along the boundaries of the logits' argmax, so that thin structures become
        separate sites. Labels are fixed before the appearance term is added to the logits. For the hinge loss
        the superpixels are split along `ground_truth`, no label is excluded, and that term is omitted.
        """
        flat_logits = logits.flatten(1).numpy()
        area = self._get_reference_area(features)
        logits_per_nat = read_buffer(self.temperature)
        margin = (ground_truth is None and self.settings.margin) or math.inf
        best_label_map, max_logits, logit_margins = find_best_labels(flat_logits)
        is_fixed = logit_margins > np.float64(margin * logits_per_nat)
        if len(self.min_object_areas) and margin < math.inf:
            is_fixed |= find_protected_pixels(
                best_label_map.reshape(features.size),
                logit_margins,
                np.array(read_buffer(self.min_object_areas)),
                np.array(read_buffer(self.min_mean_margins) or [0] * len(logits)) * logits_per_nat,
                margin * logits_per_nat,
            )
        fixed_labels = np.where(is_fixed, best_label_map, FREE_LABEL)
        if (appearance_weight := read_buffer(self.appearance_weight)) and ground_truth is None:
            ratios = compute_appearance_ratios(
                features.lab_on_cpu, best_label_map, logit_margins / logits_per_nat, is_fixed, len(logits)
            )
            ratios *= appearance_weight * logits_per_nat
            flat_logits = np.add(flat_logits, ratios, out=ratios)
            best_label_map, max_logits, _ = find_best_labels(flat_logits)
        if fixed is not None:
            fixed_labels = np.where(fixed.numpy().ravel() == FREE_LABEL, fixed_labels, fixed.numpy().ravel())
        segment_ids, fixed_labels = split_superpixels(
            self.compute_superpixels(features),
            best_label_map if ground_truth is None else ground_truth.numpy().ravel(),
            fixed_labels,
        )
        segments = SegmentedImage(
            features.pixels,
            features.lab_on_cpu.numpy(),
            segment_ids.reshape(features.size),
            fixed_labels == FREE_LABEL,
            area,
        )
        segment_sites, site_fixed_labels = merge_fixed_segments(fixed_labels)
        sites = segment_sites.take(segments.segment_ids)
        pixel_counts = np.bincount(segment_sites, segments.pixel_counts)

        max_cost = MAX_UNARY_COST_NATS if ground_truth is None else MAX_HINGE_COST_NATS
        costs = (
            pool_costs(flat_logits, max_logits, sites.ravel(), len(pixel_counts), max_cost * logits_per_nat)
            / logits_per_nat
        )
        if not self.settings.by_area:
            costs = costs / pixel_counts * area / NOMINAL_SITES_PER_IMAGE
            pixel_counts = np.full(len(pixel_counts), area / NOMINAL_SITES_PER_IMAGE)
        within_margin = costs - costs.min(0) <= margin * pixel_counts
        neighbours, affinities = link_sites(segments, segment_sites, self.settings.pairwise)
        if len(self.prices):
            initial_labels = np.where(site_fixed_labels == FREE_LABEL, costs.argmin(0), site_fixed_labels)
            site_scales = np.array(read_buffer(self.prices), np.float32)[initial_labels]
            affinities *= np.minimum(
                site_scales.repeat(np.diff(neighbours.row_offsets)), site_scales[neighbours.columns]
            )
        corners, detections = boxes or (torch.empty(0, 4), torch.empty(0, len(logits)))
        groups = {
            "image": pixel_counts[:, None] / area,
            "boxes": _count_box_overlaps(sites, corners.tolist()) / area,
        }
        if "cliques" in inputs:
            groups["cliques"] = self._compute_clique_masses(features, sites.ravel())
        if POINT_GROUPS & set(inputs):
            groups |= {kind: counts for kind, counts in self.words(features, sites).items() if kind in inputs}
        blocks = [sparse.coo_array(block) for block in groups.values() if block.shape[1]]
        members = CsrMatrix.from_matrix(sparse.hstack(blocks, dtype=np.float32))
        group_stops = np.cumsum([block.shape[1] for block in groups.values()]).tolist()
        graph = SiteGraph(
            costs=(costs / area).astype(np.float32),
            allowed=np.where(
                site_fixed_labels == FREE_LABEL,
                within_margin,
                site_fixed_labels == np.arange(len(logits))[:, None],
            ),
            areas=pixel_counts / area,
            neighbours=neighbours,
            affinities=affinities,
            members=members,
            groups=dict(zip(groups, map(slice, [0, *group_stops], group_stops), strict=False)),
            totals=np.bincount(members.columns, members.values, group_stops[-1]),
            detections=detections.numpy(),
        )
        return graph, sites

    def check_state(self, num_classes: int) -> StateChecks:
        for name, value in self.named_buffers(recurse=False):
            shapes = (
                [(0,), (num_classes,)] if name in ("prices", "min_object_areas", "min_mean_margins") else [()]
            )
            yield name, value.shape in shapes and value.isfinite().all() and (value >= 0).all()
        yield "temperature", self.temperature > 0
        yield "score_kind", self.score_kind <= max(ScoreKind)

    def _get_reference_area(self, features: ImageFeatures) -> float:
        return read_buffer(self.area) or math.prod(features.size)

    def _make_site_slic(self, area: float) -> Slic:
        return _make_slic(area * read_buffer(self.rivals) / self.settings.superpixels)

    def compute_superpixels(self, features: ImageFeatures) -> np.ndarray:
        """Return the superpixel index of each pixel, flattened."""
        if self.settings.sites == "pixels":
            return np.arange(math.prod(features.size), dtype=np.int32)
        method = (
            segment_quickshift
            if self.settings.sites == "quickshift"
            else self._make_site_slic(self._get_reference_area(features))
        )
        return features.get_feature(method).numpy().ravel()

    def _compute_clique_masses(self, features: ImageFeatures, sites: np.ndarray) -> sparse.sparray:
        area, segment_counts = self._get_reference_area(features), self.settings.cliques
        pixel_masses = np.full(len(sites), 1 / area / len(segment_counts))
        segmentations = (
            features.get_feature(_make_slic(area / segment_count)).numpy().ravel()
            for segment_count in segment_counts
        )
        return sparse.hstack(
            [sparse.csr_array((pixel_masses, (sites, segment_ids))) for segment_ids in segmentations]
        )


def _add_missing_buffers(builder: GraphBuilder, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """Migrate state from before format 4, including a bare `state_dict`, which has no format version."""
    if prefix + "temperature" in state and prefix + "min_object_areas" not in state:
        builder.min_object_areas = state[prefix + "min_object_areas"] = builder.area.new_empty(0)
        state[prefix + "score_kind"] = torch.tensor(int(ScoreKind.UNKNOWN))


def _drop_undetected_classes(
    sample: Sequence[tuple[Tensor, Tensor]], predictions: Sequence[Tensor]
) -> Sequence[tuple[Tensor, Tensor]]:
    """Return `sample` with a class unlabelled in each mask where `predictions` has no true positive for it.

    A fold of a few images often has almost no training pixels of some class. Its errors on that class
    carry no information about the scale of the logits.
    """
    filtered_pairs = []
    for (logits, mask), labels in zip(sample, predictions, strict=True):
        if (true_positives := mask[labels == mask].bincount(minlength=UNLABELLED + 1)).any():
            filtered_pairs.append((logits, mask.masked_fill(true_positives[mask.long()] == 0, UNLABELLED)))
    return filtered_pairs or sample


def _make_slic(superpixel_area: float) -> Slic:
    return Slic(max(3, round(math.sqrt(superpixel_area))))


def _count_box_overlaps(sites: np.ndarray, corners: list[list[int]]) -> np.ndarray:
    """Count the pixels of each site inside each box of `corners`: N×B."""
    site_count = sites.max() + 1
    overlap_counts = [
        np.bincount(sites[y0:y1, x0:x1].ravel(), minlength=site_count) for x0, y0, x1, y1 in corners
    ]
    return np.reshape(overlap_counts, (len(corners), site_count)).T


class InterestPoints(ResizableModule):
    """Assigns a SIFT word and a colour word to each interest point."""

    def __init__(self, settings: FieldSettings) -> None:
        super().__init__()
        self.detector = DETECTORS[settings.points]
        self.sift, self.colours = Codebook(settings.words), Codebook(settings.words)
        self.points: Tensor = nn.Buffer(torch.tensor(0.0))
        """Mean number of points per training image. Zero until the codebooks are fitted."""

    def compute_descriptors(self, features: ImageFeatures) -> tuple[Tensor, Tensor, Tensor]:
        """Return an image's N×2 point coordinates, with their SIFT descriptors and Lab colours."""
        (coordinates, sift), image = self.detector(features), features.pixels
        patch_coordinates = (
            coordinates[..., None]
            + torch.arange(COLOUR_PATCH_SIZE, device=image.device)
            - COLOUR_PATCH_SIZE // 2
        )
        y, x = (patch_coordinates[:, axis].clamp(0, size - 1) for axis, size in enumerate(features.size))
        colours = to_lab(image[:, y[:, :, None], x[:, None]].mean((2, 3))[..., None])[..., 0].T
        if len(image) == 3:
            colours[:, 0] /= 2  # Lightness depends on the illumination as much as on the object.
        return coordinates, sift, colours

    def fit(self, descriptors: list[tuple[Tensor, Tensor, Tensor]], generator: torch.Generator) -> None:
        """Fit the codebooks on `descriptors`, which holds one result of `compute_descriptors` per image."""
        _, sift, colours = map(torch.cat, zip(*descriptors, strict=True))
        self.points.fill_(len(sift) / len(descriptors))
        if len(sample_indices := torch.randperm(len(sift), generator=generator)[:MAX_CODEBOOK_POINTS]):
            self.sift.fit(sift[sample_indices], generator)
            self.colours.fit(colours[sample_indices], generator)

    def forward(self, features: ImageFeatures, sites: np.ndarray) -> dict[str, sparse.coo_array]:
        """Count the points in each of the H×W `sites`: an N×G matrix for each of `POINT_GROUPS`."""
        coordinates, sift, colours = self.compute_descriptors(features)
        table = torch.column_stack([coordinates, self.sift(sift), self.colours(colours)])
        rows, columns, words, colour_words = table.cpu().numpy().T
        point_sites, site_count = sites[rows, columns], sites.max() + 1

        def count_points(groups: np.ndarray, group_count: int) -> sparse.coo_array:
            return sparse.coo_array((np.ones(len(groups)), (point_sites, groups)), (site_count, group_count))

        return {
            "words": count_points(words, self.sift.size),
            "colours": count_points(colour_words, self.colours.size),
            "points": count_points(np.zeros_like(words), 1),
        }
