import numpy as np
import pytest
from scipy.optimize import minimize

from jcas_torch.field.learning.cutting_plane import MAX_SLACK_VARIABLES, CuttingPlane
from jcas_torch.field.learning.subgradient import Subgradient
from tests.field.objective import compute_objective

HINGE_WEIGHT, WEIGHT_COUNT = 20.0, 5


class EnumeratedExample:
    """An example with 12 enumerated labellings, of which the first is the ground truth."""

    def __init__(self, rng):
        self.table = rng.normal([0.6, 0.3, 0, -0.3, 0.1], 0.5, (12, WEIGHT_COUNT))
        self.losses = rng.random(12)
        self.table[0] = self.losses[0] = 0

    def compute_features(self, labels):
        return self.table[labels]

    def compute_loss(self, labels):
        return self.losses[labels]

    def find_most_violating_labels(self, weights):
        return (self.table @ weights - self.losses).argmin()


def compute_reference_optimum(examples):
    """Minimise eq. 19 with SLSQP, with every constraint explicit, and return the optimal value."""
    example_count = len(examples)
    rows = np.hstack(
        [np.vstack([example.table for example in examples]), np.eye(example_count).repeat(12, 0)]
    )
    losses = np.concatenate([example.losses for example in examples])
    return minimize(
        lambda variables: (
            variables[:WEIGHT_COUNT] @ variables[:WEIGHT_COUNT] / 2
            + HINGE_WEIGHT * variables[WEIGHT_COUNT:].mean()
        ),
        np.ones(WEIGHT_COUNT + example_count),
        method="SLSQP",
        bounds=[(0, None)] * (WEIGHT_COUNT + example_count),
        constraints={"type": "ineq", "fun": lambda variables: rows @ variables - losses},
    ).fun


@pytest.mark.parametrize("example_count", [1, 4, 2 * MAX_SLACK_VARIABLES + 1])
@pytest.mark.parametrize(
    "learner",
    [CuttingPlane(mu=HINGE_WEIGHT), Subgradient(mu=HINGE_WEIGHT, passes=10)],
    ids=lambda x: x.kind,
)
def test_learner_reaches_reference_optimum(learner, example_count):
    rng = np.random.default_rng(example_count)
    examples = [EnumeratedExample(rng) for _ in range(example_count)]
    weights = learner.learn_weights(examples, np.eye(WEIGHT_COUNT)[0], rng)
    assert (weights >= 0).all()
    assert compute_objective(learner, examples, weights) == pytest.approx(
        compute_reference_optimum(examples), rel=0.01
    )


def test_stochastic_steps_reach_reference_optimum():
    rng = np.random.default_rng(0)
    examples = [EnumeratedExample(rng) for _ in range(4)]
    learner = Subgradient(mu=HINGE_WEIGHT, passes=1000, step=0.5)
    weights = learner.learn_weights(examples, np.eye(WEIGHT_COUNT)[0], rng)
    assert compute_objective(learner, examples, weights) == pytest.approx(
        compute_reference_optimum(examples), rel=0.01
    )


def test_cutting_plane_stops_at_convergence():
    class CountingExample(EnumeratedExample):
        call_count = 0

        def find_most_violating_labels(self, weights):
            self.call_count += 1
            return super().find_most_violating_labels(weights)

    rng = np.random.default_rng(0)
    examples = [CountingExample(rng) for _ in range(4)]
    CuttingPlane(mu=HINGE_WEIGHT, rounds=100).learn_weights(examples, np.zeros(WEIGHT_COUNT), rng)
    assert examples[0].call_count < 15
