import numpy as np

from jcas_torch.field.learning.objective import find_most_violated_constraint


def compute_objective(learner, examples, weights):
    """Evaluate the objective of eq. 19 at `weights`."""
    hinges = [
        find_most_violated_constraint(example, weights).compute_violation(weights) for example in examples
    ]
    return weights @ weights / 2 + learner.mu * np.mean(hinges)
