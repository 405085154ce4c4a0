"""Pretrained timm networks that extract patch features from images."""

import math
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import torch
from llvmlite.binding import get_host_cpu_features
from pydantic import Field
from torch import Tensor
from torch.nn import functional as F

from jcas_torch.errors import InputError
from jcas_torch.features.color import to_greyscale
from jcas_torch.runtime.transfers import copy_to_device
from jcas_torch.settings import Settings

MAX_CONVOLUTIONAL_STRIDE = 16
"""The stages of a convolutional network with a larger stride are too coarse for segmentation."""

MASK_PATCH_COUNT, SCRIBBLE_PATCH_COUNT = 1350, 675
"""Scribbles show no boundaries, so they gain less from fine patches."""

MIN_SCRIBBLE_PATCH_COUNT, PATCH_AREA_PIXELS = 338, 14 * 14
"""From scribbles, a small image is enlarged only to reach this patch count, at the default's patch size."""


def compute_scribble_patch_count(pixel_count: int) -> int:
    """Return the default patch count for images of about `pixel_count` pixels that have scribbles."""
    return min(SCRIBBLE_PATCH_COUNT, max(MIN_SCRIBBLE_PATCH_COUNT, pixel_count // PATCH_AREA_PIXELS))


class Backbone(Settings):
    """A timm network, selected by `name`. Its weights are downloaded on first use and never saved here."""

    name: str = Field(default="vit_small_patch14_reg4_dinov2.lvd142m", pattern=r"^\w+(\.[\w-]+)?$")
    """A prefix or slash is rejected, so a model file cannot refer to an arbitrary repository or directory."""
    patches: int | None = Field(default=None, ge=1, le=1 << 16)
    """The approximate patch count that an image is resized to, unless the network's input size is fixed.

    The default depends on whether the labels are scribbles or masks, and for scribbles on the image size.
    """
    stages: int = Field(default=2, ge=1, le=8)
    """The number of evenly spaced depths whose features are concatenated. Early ones describe texture."""

    @property
    def patch_count(self) -> int:
        return self.patches or MASK_PATCH_COUNT

    @torch.no_grad()
    def __call__(self, images: Tensor) -> Tensor:
        """Return the B×h×w×D float16 features of B×C×H×W `images` in [0, 1]."""
        network = load_network(self.name, images.device)
        scale = math.sqrt(self.patch_count / images[0, 0].numel())
        grid_shape = [min(self.patch_count, max(1, round(length * scale))) for length in images.shape[2:]]
        colours = images if images.shape[1] == 3 else to_greyscale(images)
        return (
            network(colours, grid_shape, self.stages)
            .movedim(1, -1)
            .to(torch.float16, memory_format=torch.contiguous_format)
        )


@dataclass(frozen=True)
class BackboneNetwork:
    """A frozen timm model and its calling convention."""

    model: Any
    stage_index: int
    apply_norm: bool
    """Whether the model's final normalisation applies to the stage at `stage_index`."""
    fixed_size: tuple[int, int] | None
    fingerprint: int = 0

    def __call__(self, images: Tensor, grid_shape: list[int], stage_count: int = 1) -> Tensor:
        """Return B×D×h×w features. (h, w) equals `grid_shape` unless `fixed_size` is set."""
        from torchvision.transforms.v2.functional import normalize  # timm has already imported torchvision.

        mean, std = copy_to_device(
            [self.model.pretrained_cfg[name] for name in ("mean", "std")], images.device
        )
        size = self.fixed_size or [
            self.model.feature_info[self.stage_index]["reduction"] * length for length in grid_shape
        ]
        resized = F.interpolate(
            normalize(images.expand(-1, 3, -1, -1), mean, std), size, mode="bicubic", antialias=True
        )
        # Only stages of the last one's stride have its grid. In a convolutional network, there is often none.
        strides = [stage["reduction"] for stage in self.model.feature_info][: self.stage_index + 1]
        candidates = [index for index, stride in enumerate(strides) if stride == strides[-1]]
        features = self.model.forward_intermediates(
            resized.to(next(self.model.parameters()).dtype),
            indices=sorted(candidates[:: -math.ceil(len(candidates) / stage_count)]),
            norm=self.apply_norm,
            stop_early=True,
            intermediates_only=True,
        )
        return torch.cat(features, 1)


@cache
def load_network(name: str, device: torch.device) -> BackboneNetwork:
    import timm
    from timm.models import VisionTransformer

    if not timm.is_model(name) or ("." in name and name not in timm.list_pretrained()):
        raise InputError(f"backbone.name: timm has no model called {name!r}")
    # Constructing a network samples initial weights from the global generator.
    with torch.random.fork_rng(devices=[]), torch.inference_mode(False):
        with torch.device("meta"):
            template = timm.create_model(name)
            options: dict[str, Any] = {"num_classes": 0}
            if hasattr(template, "dynamic_img_size"):
                options["dynamic_img_size"] = True
            if type(template) is VisionTransformer:  # Its random initialisation is slower than loading.
                options["weight_init"] = "skip"
            weightless_network = _infer_backbone_config(name, timm.create_model(name, **options).eval())
        try:
            model = timm.create_model(name, pretrained=True, **options).eval().requires_grad_(False)
        except (OSError, RuntimeError) as error:
            cause = " ".join(str(error).split())
            raise InputError(f"backbone.name: the weights of {name} could not be loaded: {cause}") from error
        fingerprint = _compute_weight_fingerprint(model)
        return replace(
            weightless_network, model=model.to(device, _select_dtype(device)), fingerprint=fingerprint
        )


def _infer_backbone_config(name: str, model: Any) -> BackboneNetwork:
    """Infer the calling convention of `model`. It needs no weights, so this precedes the download."""
    if hasattr(model, "forward_intermediates"):
        strides = [stage["reduction"] for stage in model.feature_info]
        stage = max(
            i for i, stride in enumerate(strides) if stride <= max(MAX_CONVOLUTIONAL_STRIDE, strides[0])
        )
        for size in None, tuple(model.pretrained_cfg["input_size"][1:]):
            for apply_norm in True, False:
                network = BackboneNetwork(model, stage, apply_norm, size)
                try:
                    # Odd sizes expose the models whose windowed attention or pooling needs a fixed size.
                    if network(torch.empty(1, 3, 8, 8), [5, 7]).ndim == 4:
                        return network
                except (AssertionError, AttributeError, RuntimeError, TypeError, ValueError):
                    continue
    raise InputError(f"backbone.name: {name} gives no feature maps")


def _compute_weight_fingerprint(model: torch.nn.Module) -> int:
    """Sum the weights' bit patterns. Unlike a hash, the sum survives timm renaming or merging tensors."""
    return sum(int(weights.float().view(torch.int32).sum()) for weights in model.parameters())


def _select_dtype(device: torch.device) -> torch.dtype:
    """Return bfloat16 if `device` supports it natively, otherwise float32, as emulation is slower."""
    if device.type == "cuda":
        has_native_bfloat16 = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        has_native_bfloat16 = device.type == "cpu" and get_host_cpu_features().get("avx512bf16", False)
    return torch.bfloat16 if has_native_bfloat16 else torch.float32
