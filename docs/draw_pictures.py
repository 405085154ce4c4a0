"""Draw the figures of the README and the tutorials. Run it in the directory where their commands were run.

python docs/draw_pictures.py [tissue] [nuclei] [land] [network]
"""

import re
import sys
from collections.abc import Sequence
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import tifffile
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from PIL import Image
from skimage.color import label2rgb

from jcas_torch import FolderDataset

CLASS_COLOURS = {
    **{"gland": "#e4572e", "stroma": "#1f6fe0", "lumen": "#20b060"},
    **{"background": "#1f6fe0", "nucleus": "#f43f6b"},
    **{"farmland": "#f2d65c", "forest": "#1fa055", "town": "#e4372e", "water": "#2f8fff"},
    **{"grass": "#3cc86e", "gravel": "#5a8cfa", "brick": "#f05046"},
}


def stretch_contrast(pixels: np.ndarray) -> np.ndarray:
    low, high = np.quantile(pixels[pixels > 0], [0.002, 0.995])
    return ((pixels - low) / (high - low)).clip(0, 1)


def overlay_classes(
    image: np.ndarray, values: np.ndarray, names: Sequence[str], opacity: float
) -> np.ndarray:
    """Blend class colours into an H×W×3 `image` in [0, 1]. `values` are 1-based indices into `names`."""
    image = image.copy()
    for value, name in enumerate(names, 1):
        colour = to_rgb(CLASS_COLOURS[name])
        image[values == value] += opacity * (colour - image[values == value])
    return image


def make_figure(panels: dict[str, np.ndarray], names: Sequence[str], width: float = 10) -> Figure:
    panel_count, (height, panel_width, _) = len(panels), next(iter(panels.values())).shape
    size = width, width / panel_count * height / panel_width + 0.7
    figure, axes = plt.subplots(1, panel_count, figsize=size, layout="constrained")
    for panel, (title, image) in zip(axes.flat, panels.items(), strict=True):
        panel.imshow(image)
        panel.set_title(title)
        panel.axis("off")
    legend_handles = [Patch(color=CLASS_COLOURS[name], label=name) for name in names]
    figure.legend(
        handles=legend_handles, loc="outside lower center", ncols=len(legend_handles), frameon=False
    )
    return figure


def draw_tissue() -> Figure:
    image, scribbles, mask = (
        np.array(Image.open(f"{directory}/colon.png"))
        for directory in ("samples/tissue/images", "samples/tissue/scribbles", "runs/tissue/segmented/masks")
    )
    names = FolderDataset("samples/tissue").classes
    panels = {
        "A few strokes": overlay_classes(image / 255, scribbles, names, 1),
        "The result": overlay_classes(image / 255, mask, names, 0.5),
    }
    return make_figure(panels, names, width=7.5)


def draw_nuclei() -> Figure:
    def read_slice(directory: str, name: str) -> np.ndarray:
        return tifffile.imread(f"{directory}/{name}.tif")[6]

    control, treated = (
        np.dstack([stretch_contrast(read_slice("samples/nuclei/images", name))] * 3)
        for name in ("control", "treated")
    )
    names, object_ids = (
        FolderDataset("samples/nuclei").classes,
        read_slice("runs/nuclei/segmented/objects", "treated"),
    )
    panels = {
        "control: strokes": overlay_classes(
            control, read_slice("samples/nuclei/scribbles", "control"), names, 1
        ),
        "treated: no strokes": treated,
        "treated: its objects": label2rgb(object_ids, treated, alpha=0.45, bg_color=None),
    }
    return make_figure(panels, names)


def draw_land() -> Figure:
    def read_mosaic(directory: str) -> np.ndarray:
        return np.hstack([tifffile.imread(f"{directory}/{tile}.tif") for tile in ("west", "east")])

    dataset = FolderDataset("samples/land", "train")
    image, (_, labels) = stretch_contrast(read_mosaic("samples/land/images")[..., :3]) ** 0.8, dataset[0]
    annotations = np.pad(labels.numpy() + 1, [(0, 0), (0, labels.shape[1])])
    panels = {
        "The two tiles, with the polygons that train": overlay_classes(
            image, annotations, dataset.classes, 1
        ),
        "The two masks": overlay_classes(
            np.zeros_like(image), read_mosaic("runs/land/segmented/masks"), dataset.classes, 1
        ),
    }
    return make_figure(panels, dataset.classes)


def draw_network() -> Figure:
    page, namespace = Path(__file__).with_name("tutorial-network.md").read_text("utf-8"), {}
    exec("".join(re.findall(r"^```python\n(.*?)^```", page, re.MULTILINE | re.DOTALL)), namespace)
    image, names = namespace["test_images"][0].permute(1, 2, 0).numpy(), namespace["test"].classes
    variable_names = {"The network alone": "plain", "With the field": "labels", "The truth": "test_masks"}
    panels = {
        title: overlay_classes(image, namespace[name][0].numpy() + 1, names, 0.7)
        for title, name in variable_names.items()
    }
    return make_figure({"A test image": image} | panels, names)


FIGURES = {
    draw.__name__.removeprefix("draw_"): draw for draw in (draw_tissue, draw_nuclei, draw_land, draw_network)
}

if __name__ == "__main__":
    for name in sys.argv[1:] or FIGURES:
        FIGURES[name]().savefig(Path(__file__).with_name(f"{name}.jpg"), pil_kwargs={"quality": 88})
