import math
from itertools import combinations

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from jcas_torch.features.cache import ImageFeatures
from jcas_torch.features.color import to_lab
from jcas_torch.features.superpixels.slic import segment_slic
from jcas_torch.field.graph.builder import GraphBuilder
from jcas_torch.field.graph.edges import SegmentedImage, link_sites
from jcas_torch.field.graph.sites import find_best_labels
from jcas_torch.field.potentials import top_down
from jcas_torch.field.potentials.bottom_up import (
    BoxPotential,
    PairwisePotential,
    PotentialSum,
    RobustPnPotential,
    UnaryPotential,
)
from jcas_torch.field.settings import FieldSettings
from jcas_torch.preprocessing.validation import validate_boxes
from tests.field.builders import make_box_scenes, sample_sparse_values, to_dense

CLASS_COUNT, WORD_COUNT, IMAGE_AREA = 3, 4, 48 * 64
IMAGES, LOGITS, MASKS = make_box_scenes(1, seed=0)
HISTOGRAMS = torch.tensor([[0.0, 30, 200, 1], [7, 30, 0, 90], [300, 2, 5, 90]])
BOX = {"boxes": torch.tensor([[5.0, 8, 45, 28]]), "labels": torch.tensor([2]), "scores": torch.tensor([0.5])}


def build_potentials(kind):
    return top_down.build_top_down_potentials(
        FieldSettings(top_down=kind, words=WORD_COUNT), CLASS_COUNT, 1000, HISTOGRAMS
    )


LABEL_COSTS, LINEAR_CLASSIFIERS = build_potentials("linear")
AREA_LABEL_COSTS, AREA_BIASES, WORD_TABLE, _ = build_potentials("knots")
POTENTIALS = {
    "unary": UnaryPotential(),
    "pairwise": PairwisePotential(4),
    "cliques": RobustPnPotential(),
    "boxes": BoxPotential(),
    "label costs": LABEL_COSTS,
    "area label costs": AREA_LABEL_COSTS,
    "area biases": AREA_BIASES,
    "knots": WORD_TABLE,
    "linear": LINEAR_CLASSIFIERS,
    "histograms": build_potentials("histograms")[1],
    "fixed ratios": top_down.FixedRatioPotential([LABEL_COSTS, UnaryPotential()], np.arange(4.0)),
}


@pytest.fixture(scope="module")
def graph_factory():
    """A function that builds the test image's graph with the group kinds in `inputs`."""
    pairwise = ("contrast", "colour", "luv", "lookalikes")
    builder = GraphBuilder(
        FieldSettings(
            superpixels=50,
            margin=None,
            pairwise=pairwise,
            cliques=(12, 48),
            top_down="linear",
            words=WORD_COUNT,
        )
    )
    image, generator = ImageFeatures(IMAGES[0]), torch.Generator().manual_seed(0)
    builder.fit([(LOGITS[0], MASKS[0])], generator)
    builder.words.fit([builder.words.compute_descriptors(image)], generator)
    return lambda inputs: builder(image, LOGITS[0], inputs, boxes=validate_boxes(BOX, CLASS_COUNT))


@pytest.fixture(scope="module")
def graph_and_sites(graph_factory):
    return graph_factory(PotentialSum(list(POTENTIALS.values())).inputs)


def test_affinities_are_symmetric_and_sum_over_boundary_pixels():
    segment_ids = np.random.default_rng(0).integers(9, size=(12, 12)).astype(np.int32)
    image, segment_sites = torch.zeros(1, 12, 12), np.arange(9, dtype=np.int32) // 2
    segments = SegmentedImage(image, image.numpy(), segment_ids, np.ones(9, bool), area=1)
    neighbours, affinities = link_sites(segments, segment_sites, ["contrast", "colour"])
    lengths, sites = np.zeros((5, 5)), segment_sites[segment_ids]
    for shifted, unshifted in (sites[1:], sites[:-1]), (sites[:, 1:], sites[:, :-1]):
        np.add.at(lengths, (shifted, unshifted), shifted != unshifted)
    for kind_affinities, pixel_affinity in zip(affinities, (1, 3), strict=True):
        assert to_dense(neighbours._replace(values=kind_affinities), 5) == pytest.approx(
            pixel_affinity * (lengths + lengths.T)
        )


@pytest.mark.parametrize("shape", [(1, 1), (1, 9), (9, 1), (8, 21)])
def test_contrast_and_colour_affinities_match_sum_over_pixel_pairs(shape):
    rng = np.random.default_rng(0)
    segment_ids = np.unique(rng.integers(6, size=shape), return_inverse=True)[1].astype(np.int32)
    lab, count = 10 * rng.random((3, *shape), np.float32), segment_ids.max() + 1
    is_free = np.arange(count) % 3 > 0
    segments = SegmentedImage(torch.from_numpy(lab), lab, segment_ids, is_free, area=4)
    neighbours, affinities = link_sites(segments, np.arange(count, dtype=np.int32), ["contrast", "colour"])
    pairs = [
        (segment_ids[pixel], segment_ids[other], np.square(lab[:, *pixel] - lab[:, *other]).sum())
        for pixel, other in combinations(np.ndindex(shape), 2)
        if math.dist(pixel, other) == 1
    ]
    expected, total = np.zeros((2, count, count)), sum(contrast for *_, contrast in pairs)
    for source, target, contrast in pairs:
        if source != target and (is_free[source] or is_free[target]):
            distance = math.dist(*(lab[:, segment_ids == index].mean(1) for index in (source, target)))
            ratio = contrast * len(pairs) / total
            expected[0, source, target] += (0.2 + 0.8 * math.exp(-ratio / 2)) / 2
            expected[1, source, target] += 3 * math.exp(-math.sqrt(ratio) - distance / 5) / 2
    for values, matrix in zip(affinities, expected, strict=True):
        assert to_dense(neighbours._replace(values=values), count) == pytest.approx(matrix + matrix.T, 1e-4)


@pytest.mark.parametrize(("class_count", "pixel_count"), [(1, 3), (2, 16), (7, 100)])
def test_best_labels_and_margins_match_sorting(class_count, pixel_count):
    logits = np.random.default_rng(0).integers(5, size=(class_count, pixel_count)).astype(np.float32)
    logits[1:][logits[1:] == 0] = -np.inf
    second_logits, max_logits = np.sort(np.vstack([logits, np.full(pixel_count, -np.inf)]), 0)[-2:]
    expected = logits.argmax(0), max_logits, max_logits - second_logits
    np.testing.assert_array_equal(find_best_labels(logits), expected)


def sample_labels(graph, seed):
    """Sample labels that range from uniform to mixed, so that counts fall on both sides of the knots."""
    rng = np.random.default_rng(seed)
    return rng.choice(CLASS_COUNT, len(graph.areas), p=rng.dirichlet([0.3] * CLASS_COUNT)).astype(np.uint8)


def compute_features(name, graph, labels):
    return PotentialSum([POTENTIALS[name]]).compute_features(graph, labels)


@pytest.mark.parametrize("names", [*([name] for name in POTENTIALS), list(POTENTIALS)], ids="+".join)
@given(seed=st.integers(0, 2**32))
@settings(derandomize=True, deadline=None, max_examples=15)
def test_energy_equals_weights_times_features(graph_and_sites, names, seed):
    graph, _ = graph_and_sites
    potentials = PotentialSum([POTENTIALS[name] for name in names])
    weights = sample_sparse_values(np.random.default_rng(seed), potentials.size, 0.8)
    labels = sample_labels(graph, seed)
    energy = potentials.build_energy(graph, weights)
    assert energy.compute_value(labels) == pytest.approx(
        weights @ potentials.compute_features(graph, labels), rel=1e-5
    )


@pytest.mark.parametrize("seed", range(8))
def test_classifier_features_match_equation_8(graph_and_sites, seed):
    graph, _ = graph_and_sites
    labels = sample_labels(graph, seed)
    words = to_dense(graph.members, len(graph.totals))[:, graph.groups["words"]]
    label_histograms = np.stack([words[labels == label].sum(0) for label in range(CLASS_COUNT)])
    kernels = [
        np.minimum(histogram, training_histogram).sum()
        for histogram in label_histograms
        for training_histogram in HISTOGRAMS.numpy()
    ]
    assert compute_features("histograms", graph, labels) / POTENTIALS["histograms"].scale == pytest.approx(
        kernels
    )
    assert compute_features("label costs", graph, labels) / top_down.LABEL_COST == pytest.approx(
        label_histograms.any(1) * 1.0
    )
    assert compute_features("linear", graph, labels) / POTENTIALS["linear"].scales.item() == pytest.approx(
        label_histograms.T.ravel()
    )


@pytest.mark.parametrize("seed", range(8))
def test_clique_features_match_robust_pn_model(graph_and_sites, seed):
    graph, sites = graph_and_sites
    labels = sample_labels(graph, seed)
    total = 0
    for superpixel_size in (16, 8):
        segments = segment_slic(to_lab(IMAGES[0]), superpixel_size).numpy()
        for segment in range(segments.max() + 1):
            segment_labels = labels[sites][segments == segment]
            total += min(
                len(segment_labels) - np.bincount(segment_labels).max(),
                RobustPnPotential.TRUNCATION_FRACTION * len(segment_labels),
            )
    cost_increase = compute_features("cliques", graph, labels) - compute_features(
        "cliques", graph, 0 * labels
    )
    assert cost_increase == pytest.approx(total / IMAGE_AREA / 2, abs=1e-6)


@pytest.mark.parametrize("seed", range(8))
def test_box_cost_is_truncated_count_of_other_labels(graph_and_sites, seed):
    graph, sites = graph_and_sites
    labels = sample_labels(graph, seed)
    other_label_count = (labels[sites][8:28, 5:45] != 2).sum()
    cost_increase = compute_features("boxes", graph, labels) - compute_features(
        "boxes", graph, np.full_like(labels, 2)
    )
    assert cost_increase == pytest.approx(
        BoxPotential.FEATURE_SCALE
        * 0.5
        * min(other_label_count, BoxPotential.TRUNCATION_FRACTION * 800)
        / IMAGE_AREA,
        abs=1e-6,
    )


@pytest.mark.parametrize("name", POTENTIALS)
def test_potential_reads_only_declared_inputs(graph_factory, graph_and_sites, name):
    inputs = POTENTIALS[name].inputs
    (minimal_graph, _), (full_graph, _) = graph_factory(inputs), graph_and_sites
    # These two have a negligible cost, so every graph has them.
    assert set(minimal_graph.groups) == {*inputs, "image", "boxes"}
    labels = sample_labels(full_graph, 0)
    assert compute_features(name, minimal_graph, labels) == pytest.approx(
        compute_features(name, full_graph, labels)
    )
