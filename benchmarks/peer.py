"""Command-line interface of the baselines, for timing against train.py and infer.py.

python benchmarks/peer.py train forest LABELLED_FOLDER MODEL
python benchmarks/peer.py infer MODEL PHOTOS OUTPUT
"""

import pickle
import sys
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

BASELINE_CLASSES = {
    "forest": ("forest", "ForestBaseline"),
    "probe": ("pretrained", "ProbeBaseline"),
}
"""The module and class of each baseline, which trains on H×W×3 uint8 images and H×W label masks."""


def read_rgb_image(path: Path) -> np.ndarray:
    return np.array(Image.open(path).convert("RGB"))


def load_model(model_path: Path) -> Any:
    return pickle.loads(model_path.read_bytes())


def train_baseline(name: str, root: str, model_path: str) -> None:
    module_name, class_name = BASELINE_CLASSES[name]
    image_paths = sorted(Path(root, "images").iterdir())
    data = [
        (read_rgb_image(path), np.array(Image.open(Path(root, "masks", f"{path.stem}.png"))))
        for path in image_paths
    ]
    Path(model_path).write_bytes(pickle.dumps(getattr(import_module(module_name), class_name)(data)))


def run_inference(model_path: str, image_directory: str, output_directory: str) -> None:
    predict = load_model(Path(model_path))
    Path(output_directory).mkdir(parents=True, exist_ok=True)
    for path in sorted(Path(image_directory).iterdir()):
        Image.fromarray(predict(read_rgb_image(path)).astype(np.uint8)).save(
            Path(output_directory, f"{path.stem}.png"), compress_level=1
        )


if __name__ == "__main__":
    {"train": train_baseline, "infer": run_inference}[sys.argv[1]](*sys.argv[2:])
