"""Settings for the field's structure and learner."""

from typing import Annotated, Literal, Self

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from jcas_torch.features.interest_points import DETECTORS
from jcas_torch.field.graph.edges import AFFINITIES
from jcas_torch.field.learning.cutting_plane import CuttingPlane
from jcas_torch.field.learning.subgradient import Subgradient
from jcas_torch.settings import Settings, make_choice_validator

AffinityKind = Annotated[str, make_choice_validator(AFFINITIES)]


class FieldSettings(Settings):
    """The defaults suit the logits of any model."""

    sites: Literal["slic", "quickshift", "pixels"] = "slic"
    superpixels: PositiveInt = 3000
    """SLIC superpixels per typical image × competing labels per pixel. It sets the graph cuts' cost."""
    by_area: bool = True
    """Weight each site by its area in the unary term and the loss. The paper weights all sites equally."""
    margin: PositiveFloat | None = 5.0
    """Exclude labels this many calibrated nats below the best, so that confident pixels never change."""
    pairwise: tuple[AffinityKind, ...] = Field(default=("contrast", "colour", "lookalikes"), min_length=1)
    """The kinds of affinity between sites. Each has its own weight."""
    few_mask_smoothing: PositiveFloat = 1.0
    """Multiplier of the default pairwise weights when the masks are too few to detect excess smoothing."""
    appearance: bool = False
    """Also move boundaries by the local colours of their classes, at the resolution of pixels."""
    by_width: bool = True
    """Reduce the boundary cost next to a thin class."""
    cliques: tuple[PositiveInt, ...] = ()
    """Robust Pn cliques: one SLIC segmentation per entry, with about that many segments."""

    top_down: Literal["knots", "histograms", "linear"] | None = "knots"
    """Knot tables over area, SIFT words and colours; the paper's a[l,s] and b[l]; or its Remark 1."""
    points: Annotated[str, make_choice_validator(DETECTORS)] = "shared"
    words: PositiveInt = 20
    separate: bool = False
    """Also learn the stage `separate`, whose classifiers are SVMs trained separately from the field."""

    learner: Annotated[Subgradient | CuttingPlane, Field(discriminator="kind")] = Subgradient()
    validate_strengths: bool = True

    @model_validator(mode="after")
    def _check_separate_has_histograms(self) -> Self:
        if self.separate and self.top_down != "histograms":
            raise ValueError("separate needs top_down=histograms")
        return self
