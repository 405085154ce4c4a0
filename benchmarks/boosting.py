"""Time one boosting round on CamVid's training images, for each backend and search mode.

python benchmarks/boosting.py DATA/camvid [--backends numba torch] [--threads 1]
"""

import argparse
import time
from importlib.util import find_spec
from pathlib import Path

import torch

from jcas_torch import Segmenter
from jcas_torch.boosting.booster import ROUNDS_PER_RESAMPLE, BoostSettings
from jcas_torch.data.benchmarks import camvid
from jcas_torch.presets import ModelSettings
from jcas_torch.runtime.precision import use_full_precision
from jcas_torch.unary.stypboost.channels import build_channels
from jcas_torch.unary.stypboost.classifier import BoostedSettings
from jcas_torch.unary.stypboost.input_encoder import BoostingInputEncoder
from jcas_torch.unary.stypboost.model import StyledBooster
from jcas_torch.unary.stypboost.styles.model import StyleHyperparameters
from jcas_torch.unary.stypboost.training import BoosterTrainer

CELL_STRIDE = 5
SEARCH_CASES = ("sampled", 1), ("sampled", 4), ("exact", 1)
"""Pairs of a search mode and a style count."""


@use_full_precision()
def build_trainer(root: Path, device: torch.device) -> BoosterTrainer:
    settings, generator = BoostedSettings(stride=CELL_STRIDE), torch.Generator().manual_seed(0)
    model = Segmenter(ModelSettings(unary=settings)).to(device)
    examples, words = model.prepare_training_examples(camvid.load(root).train), model.extractors["words"]
    words.fit(examples, generator)
    examples.cache_feature(words, words.title)
    encoders = dict.fromkeys(examples, BoostingInputEncoder())
    return BoosterTrainer(examples, encoders, [], settings.channels, settings.booster, generator)


@use_full_precision()
def time_round(trainer: BoosterTrainer, settings: BoostSettings, style_count: int, round_count: int) -> float:
    """Return the seconds per round, including resampling, binning, the search and updating every cell.

    Style estimation is excluded.
    """
    generator = torch.Generator().manual_seed(0)
    images, num_classes = list(trainer.images.values()), trainer.training.num_classes
    channels = build_channels(trainer.families, trainer.centres, images, num_classes, generator)
    model = StyledBooster(settings).to(channels.kind.device)
    plan = StyleHyperparameters("appearance", style_count, 0.1)
    # A warm-up round compiles the kernels and estimates the styles.
    model.fit(images, channels, plan, num_classes, 1, generator)
    style_vectors = model.styles(images).exp().round() @ model.styles.vectors
    samples, labels = model.build_samples(images), torch.cat([image.labels.flatten() for image in images])
    start = time.perf_counter()
    model.booster.fit(samples, labels, style_vectors, num_classes, round_count, generator)
    model.booster.base.cpu()
    return (time.perf_counter() - start) / round_count


def time_search_modes(data_directory: Path, device: str, round_count: int) -> dict[str, float]:
    """Return the seconds for `round_count` rounds in each search mode, with the fastest backend."""
    trainer, searches = build_trainer(data_directory / "camvid", torch.device(device)), ("exact", "sampled")
    return {
        search: round_count * time_round(trainer, BoostSettings(search=search), 1, round_count)
        for search in searches
    }


def main() -> None:
    has_gpu = torch.cuda.is_available()
    available = ["numba", "torch", *(["triton"] if has_gpu and find_spec("triton") else [])]
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("root", type=Path)
    parser.add_argument("--backends", nargs="+", choices=available, default=available)
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)

    trainers: dict[torch.device, BoosterTrainer] = {}
    print(f"{'back end':10}{'device':8}{'search':9}{'styles':>6}{'ms a round':>12}")
    for name in arguments.backends:
        device = torch.device("cuda" if has_gpu and name != "numba" else "cpu")
        if device not in trainers:
            trainers[device] = build_trainer(arguments.root, device)
        resample_count = 1 if name == "torch" else 8
        for search, style_count in SEARCH_CASES:
            round_count = resample_count * (
                1 if search == "exact" and device.type == "cpu" else ROUNDS_PER_RESAMPLE
            )
            settings = BoostSettings(search=search, backend="torch" if name == "torch" else "auto")
            seconds = time_round(trainers[device], settings, style_count, round_count)
            print(f"{name:10}{device.type:8}{search:9}{style_count:6}{1000 * seconds:12.1f}", flush=True)


if __name__ == "__main__":
    main()
