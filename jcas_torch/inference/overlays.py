"""Rendering of images and label overlays for display."""

import io
from itertools import chain

from PIL import Image, ImageFilter
from torch import Tensor

from jcas_torch.constants import UNLABELLED
from jcas_torch.features.cache import ImageSource
from jcas_torch.geometry import Tiling
from jcas_torch.io.legend import Legend

OVERLAY_OPACITY = 0.55


def to_rgb_image(image: Tensor) -> Image.Image:
    """Convert a C×H×W `image` in [0, 1] to RGB: its first three channels, or their mean if it has fewer."""
    rgb = image[:3] if len(image) >= 3 else image.mean(0).expand(3, -1, -1)
    return Image.fromarray((255 * rgb.clamp(0, 1)).round_().byte().permute(1, 2, 0).cpu().numpy())


def render_greyscale(image: ImageSource) -> Image.Image:
    """Convert a C×H×W `image` in [0, 1] to greyscale, one tile at a time."""
    greyscale = Image.new("L", (image.shape[2], image.shape[1]))
    for core, _ in Tiling().make_tiles(image.shape[1:]):
        greyscale.paste(to_rgb_image(image[core]).convert("L"), (core.corner[1], core.corner[0]))
    return greyscale


def render_overlay(
    greyscale: Image.Image, labels: Tensor, legend: Legend, transparent_label: int | None = None
) -> Image.Image:
    """Blend class colours over `greyscale`, except for `transparent_label`. Unlabelled pixels are dark."""
    label_image, background = Image.fromarray(labels.byte().cpu().numpy()), greyscale.convert("RGB")
    overlay_mask = label_image.point(lambda label: 255 * (label != transparent_label))
    return Image.composite(
        Image.blend(background, _apply_palette(label_image, legend), OVERLAY_OPACITY),
        background,
        overlay_mask,
    )


def render_scribbles(greyscale: Image.Image, labels: Tensor, legend: Legend) -> Image.Image:
    """Draw scribbles over `greyscale`, opaque and dilated so that they are visible in a thumbnail."""
    # `UNLABELLED` is the largest value, so a minimum filter dilates the labels.
    dilated = Image.fromarray(labels.byte().cpu().numpy()).filter(ImageFilter.MinFilter(3))
    scribble_mask = dilated.point(lambda label: 255 * (label != UNLABELLED))
    return Image.composite(_apply_palette(dilated, legend), greyscale.convert("RGB"), scribble_mask)


def encode_image(pil_image: Image.Image, image_format: str) -> bytes:
    file = io.BytesIO()
    pil_image.save(file, image_format, compress_level=1)
    return file.getvalue()


def _apply_palette(labels: Image.Image, legend: Legend) -> Image.Image:
    labels.putpalette(bytes(chain(*legend.colours)).ljust(3 * (UNLABELLED + 1), b"\0"))
    return labels.convert("RGB")
