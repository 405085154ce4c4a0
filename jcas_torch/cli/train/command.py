"""The training command: it loads the dataset, trains and scores the model, and writes the report."""

import shlex
import socket
import sys
import time
from collections.abc import Sequence
from functools import partial
from typing import Any

from hydra.core.config_store import ConfigStore
from hydra.utils import get_method

from jcas_torch import presets
from jcas_torch.cli.config import TrainOptions, launch_command
from jcas_torch.cli.console import print_scores, print_table
from jcas_torch.cli.devices import use_device
from jcas_torch.cli.interrupts import handle_interrupt
from jcas_torch.cli.train.precompilation import compile_in_background
from jcas_torch.cli.train.run import TrainingRun
from jcas_torch.data.dataset import DatasetSplits
from jcas_torch.data.validation import check_dataset
from jcas_torch.errors import InputError
from jcas_torch.field.settings import FieldSettings
from jcas_torch.model_selection.cross_validation import OutOfFoldModels
from jcas_torch.presets import ModelSettings
from jcas_torch.reporting.evaluation import (
    DEFAULT_STAGES,
    Evaluation,
    segment_dataset,
    segment_held_out_images,
)
from jcas_torch.reporting.html_report import render_report
from jcas_torch.runtime.distributed import DistributedContext, get_local_rank
from jcas_torch.runtime.memory import TrainingMemoryBudget
from jcas_torch.unary.base import Unary

TARGET_ALIASES = {
    "jcas_torch.cli.experiments.jcas.table": "jcas_torch.cli.experiments.jcas.reproduce_table",
    **{
        f"jcas_torch.cli.experiments.stypboost.{alias}": f"jcas_torch.cli.experiments.stypboost.{name}"
        for alias, name in (("scenes", "reproduce_scene_tables"), ("roads", "reproduce_road_table"))
    },
    **{
        f"jcas_torch.data.{name}.load": f"jcas_torch.data.benchmarks.{name}.load"
        for name in ("camvid", "corel", "graz02", "msrc21")
    },
}
"""Maps each `_target_` in the configs of earlier releases, which users may have copied, to its function."""


@handle_interrupt()
def main() -> None:
    _register_default_settings()
    launch_command("train", run_training)


def run_training(config: dict[str, Any]) -> None:
    start_time, options = time.perf_counter(), TrainOptions.from_mapping(config)
    settings = ModelSettings.from_mapping(options.model).copy_with_overrides(
        {"field": {"learner": options.learner}}
    )
    with use_device(options.device) as (device, ranks), compile_in_background():
        host_devices = ranks.gather_values((socket.gethostname(), device))
        if device.type == "cuda" and len(set(host_devices)) < len(host_devices):
            raise InputError("device: training needs a GPU for each process; start fewer and use device=auto")
        splits = _load_dataset(options.dataset, ranks)
        ranks.run_on_rank_zero(partial(_print_dataset_summary, splits, settings))
        run = TrainingRun(options, settings, splits, device, ranks, start_time)
        if options.table:
            _call_target(options.table, run)
        else:
            train_and_score(run)


def _load_dataset(config: dict[str, Any], ranks: DistributedContext) -> DatasetSplits:
    """Load the dataset of `config`. Local rank 0 loads it first, since it may have to download it."""
    splits = None if get_local_rank() else _call_target(config)
    ranks.gather_values(None)
    return splits or _call_target(config)


def _print_dataset_summary(splits: DatasetSplits, settings: ModelSettings) -> None:
    """Validate the dataset, and print its class counts and notes."""
    cache_bytes = TrainingMemoryBudget.from_gib(settings.memory).image_bytes
    summary = check_dataset(splits, settings.resample, cache_bytes, settings.match_channels)
    rows = ((count.name, f"{100 * count.pixel_fraction:.2f}", count.image_count) for count in summary.classes)
    print_table(["class", "% of labels", "training images"], rows)
    for note in (*splits.notes, *summary.notes):
        print(note)


def _call_target(config: dict[str, Any], *arguments: Any) -> Any:
    """Call the `_target_` of `config`. Hydra's `instantiate` would wrap an `InputError`."""
    options = dict(config)
    target = options.pop("_target_")
    return get_method(TARGET_ALIASES.get(target, target))(*arguments, **options)


def _register_default_settings() -> None:
    """Register the defaults, which are defined in code, with Hydra: it can override only existing keys."""
    store = ConfigStore.instance()
    for name in presets.load_config_group("model"):
        settings = presets.load_preset(name).model_dump(mode="json", exclude={"field": {"learner"}})
        store.store(name, settings, group="settings/model")
    for name, learner in presets.load_config_group("learner").items():
        settings = FieldSettings.from_mapping({"learner": learner}).learner.model_dump(mode="json")
        store.store(name, settings, group="settings/learner")


def train_and_score(run: TrainingRun, stages: Sequence[str] = DEFAULT_STAGES) -> dict[str, Any]:
    """Write the model, metrics.json and report.html, and return the scores by split and stage."""
    model, out_of_fold = run.train_model()
    with run.time_stage("scoring"):
        splits = run.evaluation_splits
        for note in splits.notes:
            print(note)
        reported_stages = [*model.unary.components, *stages]
        evaluations = {
            name: Evaluation.from_dataset(model, dataset, reported_stages, run.ranks)
            for name, dataset in splits.items()[1:]
        }
        if evaluations or out_of_fold is None:
            report_cases = segment_dataset(model, splits.items()[-1][1])
        else:
            key = _get_training_score_key(out_of_fold)
            evaluations[key], image_indices = Evaluation.from_held_out(model, out_of_fold, reported_stages)
            stems = run.splits.train.stems + (run.splits.val.stems if run.splits.val else [])
            report_cases = segment_held_out_images(model, stems, image_indices, out_of_fold)
    metrics: dict[str, Any] = {
        name: evaluation.compute_scores(stages) for name, evaluation in evaluations.items()
    }
    for name, stage_scores in metrics.items():
        print_scores(name, stage_scores, model.classes)
    run.write_file(
        "report.html", lambda: render_report(model, splits, evaluations, report_cases, run.stage_seconds)
    )
    run.write_json(
        "metrics.json",
        metrics | {"seconds": run.stage_seconds | {"total": time.perf_counter() - run.start_time}},
    )
    run.ranks.run_on_rank_zero(run.remove_temporary_files)
    infer_command = "python infer.py" if sys.argv[0].endswith(".py") else "jcas-infer"
    print(f"Wrote the model, metrics.json and report.html to {run.options.output}. To segment images:")
    checkpoint_argument = shlex.quote(f"checkpoint={run.model_file.as_posix()}")
    print(f"  {infer_command} {checkpoint_argument} input=YOUR_IMAGES output=segmented")
    return metrics


def _get_training_score_key(out_of_fold: OutOfFoldModels[Unary]) -> str:
    """Return the metrics.json key for scores that are computed on the training images."""
    if not out_of_fold.is_out_of_sample:
        return "train"
    return "same_scene" if out_of_fold.examples.is_single_scene else "cross_validation"
