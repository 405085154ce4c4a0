"""Selection of the style kind, the style count and β by validation on held-out images."""

from collections.abc import Callable
from functools import cache
from typing import Literal

import numpy as np
from pydantic import Field, NonNegativeFloat, PositiveInt

from jcas_torch.metrics import compute_gain_lower_bound
from jcas_torch.settings import Settings
from jcas_torch.unary.stypboost.styles.model import StyleHyperparameters

MIN_IMAGES_PER_STYLE = 6
"""A larger style count is evaluated only if there are at least this many training images per style."""

MIN_STYLE_GAIN_MIOU = 1.0
"""The mIoU gain required of a larger style count. Each style adds a pass over every image at inference."""


class StyleSettings(Settings):
    kinds: tuple[Literal["scenes", "appearance"], ...] = Field(default=("scenes", "appearance"), min_length=1)
    """Cluster images by labels (`scenes`) or visual words (`appearance`). User styles override both."""
    counts: tuple[PositiveInt, ...] = Field(default=(1, 2, 4), min_length=1)
    betas: tuple[NonNegativeFloat, ...] = Field(default=(0.1,), min_length=1)
    keep: Literal["best", "all"] = "best"
    """Train one model, with the best of `counts`, or one model for each count."""
    inference: Literal["latent", "classifier", "cascade"] = "latent"


def select_style_hyperparameters(
    settings: StyleSettings,
    image_count: int,
    named_style_count: int,
    run_trial: Callable[[StyleHyperparameters], np.ndarray],
) -> list[StyleHyperparameters]:
    """Return the hyperparameters of the models to train, in descending order of style count.

    Args:
        image_count: the number of training images.
        named_style_count: the number of user-specified styles, or 0.
        run_trial: trains a model for a few rounds, and returns each held-out image's confusion matrix.
    """
    run_trial = cache(run_trial)

    def select_best_candidate(candidates: list[StyleHyperparameters]) -> StyleHyperparameters:
        """Return the best of `candidates`. An earlier one wins unless a later one is significantly better."""
        best_candidate = candidates[0]
        for candidate in candidates[1:]:
            matrices = run_trial(candidate), run_trial(best_candidate)
            min_gain = MIN_STYLE_GAIN_MIOU * (candidate.style_count > best_candidate.style_count)
            if (
                compute_gain_lower_bound(*matrices) > 0
                and compute_gain_lower_bound(*matrices, margin=0) > min_gain
            ):
                best_candidate = candidate
        return best_candidate

    def list_candidates(style_count: int, kinds: tuple) -> list[StyleHyperparameters]:
        return (
            [StyleHyperparameters(kind, style_count, beta) for kind in kinds for beta in settings.betas]
            if style_count > 1
            else [StyleHyperparameters()]
        )

    if named_style_count:
        return [select_best_candidate(list_candidates(named_style_count, ("given",)))]
    if settings.keep == "all":
        style_counts = sorted(
            {min(style_count, max(1, image_count // 2)) for style_count in settings.counts}, reverse=True
        )
        return [
            select_best_candidate(list_candidates(style_count, settings.kinds))
            for style_count in style_counts
        ]
    min_count, *larger_counts = sorted(set(settings.counts))
    best_candidate = select_best_candidate(
        list_candidates(min(min_count, max(1, image_count // 2)), settings.kinds)
    )
    for style_count in larger_counts:
        if image_count < MIN_IMAGES_PER_STYLE * style_count:
            break
        kinds = settings.kinds if best_candidate.kind == "none" else (best_candidate.kind,)
        if (
            best_candidate := select_best_candidate([best_candidate, *list_candidates(style_count, kinds)])
        ).style_count < style_count:
            break
    return [best_candidate]
