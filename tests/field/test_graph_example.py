import numpy as np
import pytest
import torch

from jcas_torch import UNLABELLED
from jcas_torch.features.cache import ImageFeatures
from jcas_torch.field.graph.builder import GraphBuilder
from jcas_torch.field.learning.cutting_plane import CuttingPlane
from jcas_torch.field.learning.graph_example import FieldExample, LabelledGraph, LabellingPair
from jcas_torch.field.learning.subgradient import Subgradient
from jcas_torch.field.potentials.bottom_up import PairwisePotential, PotentialSum, UnaryPotential
from jcas_torch.field.potentials.top_down import AREA_KNOTS, AREA_SCALES, KnotTable
from jcas_torch.field.settings import FieldSettings
from tests.field.builders import enumerate_labellings
from tests.field.objective import compute_objective

POTENTIALS = PotentialSum(
    [
        UnaryPotential(),
        PairwisePotential(1),
        KnotTable("label_costs", "image", (1, 2), AREA_KNOTS, AREA_SCALES),
    ]
)
INITIAL_WEIGHTS = np.eye(POTENTIALS.size)[0]
MASK = torch.tensor([[0, 0, 1], [0, 0, 1]])
TRUE_LABELS = MASK.flatten().byte().numpy()


def make_example(seed, mask=MASK):
    """Return an example with six pixels and two labels, for which alpha-expansion is exact."""
    generator = torch.Generator().manual_seed(seed)
    logits = torch.stack([1 - MASK, MASK]) + torch.randn(2, 2, 3, generator=generator)
    builder = GraphBuilder(FieldSettings(sites="pixels", pairwise=("contrast",), margin=None))
    graph, sites = builder(ImageFeatures(torch.rand(3, 2, 3, generator=generator)), logits, POTENTIALS.inputs)
    return FieldExample(LabelledGraph.from_mask(graph, sites, mask.numpy()), POTENTIALS)


def test_loss_matches_equation_18():
    assert make_example(0).compute_loss(
        LabellingPair(np.array([1, 0, 0, 0, 0, 1]), TRUE_LABELS)
    ) == pytest.approx(1 / 4 + 1 / 2)


@pytest.mark.parametrize(("by_area", "expected_loss"), [(True, 1 / 4), (False, 1 / 2)])
def test_by_area_selects_area_or_uniform_site_weights(by_area, expected_loss):
    logits = torch.tensor([[[1.0, 1, 1, 0]], [[0, 0, 0, 1]]])
    builder = GraphBuilder(FieldSettings(superpixels=1, margin=None, by_area=by_area))
    builder.area.fill_(100)
    graph, sites = builder(ImageFeatures(torch.zeros(1, 1, 4)), logits, ())
    example = FieldExample(LabelledGraph.from_mask(graph, sites, np.zeros((1, 4), np.uint8)), POTENTIALS)
    assert example.compute_loss(LabellingPair(np.array([0, 1]), np.array([0, 0]))) == pytest.approx(
        expected_loss
    )
    assert graph.costs.sum(0) == pytest.approx(graph.areas)


@pytest.mark.parametrize("seed", range(10))
def test_loss_augmented_inference_finds_maximum_violation(seed):
    example, weights = make_example(seed), np.random.default_rng(seed).random(POTENTIALS.size)

    def compute_violation(labels):
        return example.compute_loss(labels) - weights @ example.compute_features(labels)

    max_violation = max(
        compute_violation(LabellingPair(candidate, TRUE_LABELS)) for candidate in enumerate_labellings(6, 2)
    )
    assert compute_violation(example.find_most_violating_labels(weights)) == pytest.approx(max_violation)


def test_unlabelled_sites_are_imputed_and_have_zero_loss():
    mask = torch.full((2, 3), UNLABELLED)
    mask[0, 0] = 1
    example = make_example(0, mask)
    assert example.find_most_violating_labels(INITIAL_WEIGHTS).ground_truth.tolist() != [1] * 6
    assert (
        example.find_most_violating_labels(
            INITIAL_WEIGHTS + 1000 * np.roll(INITIAL_WEIGHTS, 1)
        ).ground_truth.tolist()
        == [1] * 6
    )
    assert example.compute_loss(LabellingPair(np.array([1, 0, 0, 0, 0, 0]), TRUE_LABELS)) == 0


def test_learners_reach_same_objective_on_field():
    examples = [make_example(seed) for seed in range(4)]
    cutting_plane_objective, subgradient_objective = (
        compute_objective(
            learner, examples, learner.learn_weights(examples, INITIAL_WEIGHTS, np.random.default_rng(0))
        )
        for learner in (CuttingPlane(mu=50), Subgradient(mu=50))
    )
    assert subgradient_objective == pytest.approx(cutting_plane_objective, rel=0.01)
