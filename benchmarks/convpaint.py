"""The Convpaint baseline with default settings (`pip install napari-convpaint pyside6`) and timm weights."""

from collections.abc import Sequence
from copy import deepcopy
from functools import cache
from typing import Any
from unittest.mock import patch

import numpy as np
import timm
from cachetools import cached
from torch import Tensor, nn

from jcas_torch.features.backbone import Backbone


class ConvpaintBaseline:
    """Takes H×W×3 uint8 images. `extractor` is `vgg` or `dinov2`."""

    def __init__(self, extractor: str, data: Sequence[tuple[np.ndarray, np.ndarray]]) -> None:
        self.model = _build_model(extractor)
        # Convpaint's labels start at 1. Adding 1 in uint8 wraps unlabelled 255 to its 0.
        self.model.train([np.moveaxis(image, -1, 0) for image, _ in data], [mask + 1 for _, mask in data])

    def __call__(self, image: np.ndarray) -> np.ndarray:
        return self.model.segment(np.moveaxis(image, -1, 0)) - 1


class LiveConvpaint:
    """Segments one H×W×C image. Features are recomputed for each stroke, unless `cache_features` is set."""

    def __init__(self, extractor: str, image: np.ndarray, cache_features: bool = False) -> None:
        self.model = _build_model(extractor)
        self.image = np.moveaxis(np.broadcast_to(image, (*image.shape[:2], 3)), -1, 0).copy()
        if cache_features:
            self.model.set_params(tile_annotations=False)
            feature_model = self.model.fe_model
            cache_by_resolution = cached({}, key=lambda *_, patched, device: patched)
            feature_model.extract_features_pyramid = cache_by_resolution(
                feature_model.extract_features_pyramid
            )

    def __call__(self, strokes: np.ndarray) -> np.ndarray:
        self.model.train(self.image, strokes)
        return self.model.segment(self.image)


def _build_model(extractor: str) -> Any:
    from napari_convpaint import ConvpaintModel
    from napari_convpaint.feature_extractors.dino import Dinov2Features
    from napari_convpaint.feature_extractors.nnlayers import Hookmodel

    with (
        patch.object(Hookmodel, "create_model", staticmethod(lambda name: deepcopy(_load_vgg()))),
        patch.object(Dinov2Features, "create_model", staticmethod(lambda name: _load_dinov2())),
    ):
        model = ConvpaintModel(extractor)
        model.set_params(channel_mode="rgb")
    return model


@cache
def _load_vgg() -> nn.Module:
    """Return torchvision's VGG16, whose layers Convpaint selects by name. The classifier head is unused."""
    from torchvision.models import vgg16

    network = vgg16().eval()
    network.classifier = nn.Sequential()
    network.features.load_state_dict(
        timm.create_model("vgg16.tv_in1k", pretrained=True).features.state_dict()
    )
    return network


@cache
def _load_dinov2() -> nn.Module:
    return _Dinov2Adapter()


class _Dinov2Adapter(nn.Module):
    """The DINOv2 network that Convpaint and the `dino` preset use, with the original DINOv2 interface."""

    def __init__(self) -> None:
        super().__init__()
        self.network = timm.create_model(Backbone().name, pretrained=True, dynamic_img_size=True).eval()

    def forward_features(self, images: Tensor) -> dict[str, Tensor]:
        tokens = self.network.forward_features(images)
        return {"x_norm_patchtokens": tokens[:, self.network.num_prefix_tokens :]}
