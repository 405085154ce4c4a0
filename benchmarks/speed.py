"""Time and peak memory of every interface and model, each compared with its baseline.

python benchmarks/speed.py DATA [--parts peers commands ranks busy compiling fields learning inputs gpu]

DATA has a subdirectory for each dataset. Each figure is measured in a separate process, at default settings.
"""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from importlib import import_module
from inspect import signature
from itertools import product
from pathlib import Path
from typing import Any

import calls
import inputs
from timing import ResourceUsage, call_in_subprocess, run_python

BASELINE_BY_MODEL = {"hybrid": "forest", "dino": "probe", "jcas": "forest", "stypboost": "forest"}
TRAINING_IMAGE_COUNT = 10
"""The number of training images of a real dataset. Synthetic ones have `LARGE_TRAINING_IMAGE_COUNT`."""

LARGE_IMAGE_SIZE, LARGE_TRAINING_IMAGE_COUNT = (3000, 4000), 2
IMAGE_COUNT_BY_INPUT = {"corel": 20, "msrc21": 20, "camvid": 100, "graz02": 20, "12mp-2": 1, "12mp-21": 1}
"""The number of images to segment for each input."""

THROUGHPUT_IMAGE_COUNT, DEFAULT_ROUND_COUNT = 1000, 5000

API_COMPARISONS = (
    ("hybrid", "scribbles", "forest"),
    ("hybrid", "scribbles", "convpaint_vgg"),
    ("dino", "scribbles", "convpaint_dino"),
    ("dino", "few", "unet"),
    ("jcas", "few", "forest"),
    ("stypboost", "few", "forest"),
)
"""For the part `peers`: a model, a label budget, and the baseline of accuracy.py to compare it with."""


def print_row(
    title: str, usage: ResourceUsage, baseline_usage: ResourceUsage | None = None, note: str = ""
) -> None:
    """Print a row of a Markdown table."""
    cells = [f"{usage.seconds:.3g}", f"{usage.peak_gib:.1f}" if usage.peak_gib else "", "", "", ""]
    if baseline_usage:
        cells[2:] = (
            f"{baseline_usage.seconds:.3g}",
            f"{baseline_usage.peak_gib:.1f}" if baseline_usage.peak_gib else "",
            f"{baseline_usage.seconds / usage.seconds:.2f}",
        )
    print("|", " | ".join([title, *cells, note]), "|", flush=True)


def memoize_calls(function: Callable[..., Any]) -> Callable[..., Any]:
    """Memoise `function`, so that a call that omits default arguments equals one that passes them."""
    cached, function_signature = cache(function), signature(function)

    def call_cached_function(*arguments: Any) -> Any:
        bound = function_signature.bind(*arguments)
        bound.apply_defaults()
        return cached(*bound.args)

    return call_cached_function


@dataclass(frozen=True)
class BenchmarkRunner:
    data_directory: Path
    work_directory: Path
    device: str

    @memoize_calls
    def prepare_training_data(self, name: str, training_count: int | None = TRAINING_IMAGE_COUNT) -> Path:
        root = self.work_directory / f"{name}-labelled{training_count}"
        if name.startswith("12mp"):
            call_in_subprocess(
                inputs.write_synthetic_dataset,
                root,
                int(name[5:]),
                LARGE_IMAGE_SIZE,
                range(LARGE_TRAINING_IMAGE_COUNT),
                500,
            )
        else:
            call_in_subprocess(inputs.copy_labelled_images, root, self.data_directory, name, training_count)
        return root

    @memoize_calls
    def prepare_images(self, name: str, image_count: int) -> Path:
        root = self.work_directory / f"{name}-photos{image_count}"
        if name.startswith("12mp"):
            call_in_subprocess(
                inputs.write_synthetic_dataset,
                root,
                int(name[5:]),
                LARGE_IMAGE_SIZE,
                range(100, 100 + image_count),
                500,
            )
        else:
            call_in_subprocess(
                inputs.copy_test_images, root / "images", self.data_directory, name, image_count
            )
        return root / "images"

    @memoize_calls
    def train_model(
        self, name: str, model: str, training_count: int | None = TRAINING_IMAGE_COUNT
    ) -> tuple[Path, ResourceUsage]:
        root = self.prepare_training_data(name, training_count)
        output = root.with_name(f"{root.name}-{model}")
        if model not in BASELINE_BY_MODEL:
            return output, run_python("benchmarks/peer.py", "train", model, root, output)
        settings = "dataset=folder", f"dataset.root={root}", f"model={model}", f"device={self.device}"
        return output / "model.safetensors", run_python(
            "train.py", *settings, f"output={output}", "overwrite=true"
        )

    @memoize_calls
    def time_inference(
        self, name: str, model: str, image_count: int, training_count: int | None = TRAINING_IMAGE_COUNT
    ) -> ResourceUsage:
        return self.segment_images(
            model, self.train_model(name, model, training_count)[0], self.prepare_images(name, image_count)
        )

    def segment_images(
        self, model: str, checkpoint: Path, image_directory: Path, **environment: str
    ) -> ResourceUsage:
        shutil.rmtree(output := self.work_directory / "segmented", ignore_errors=True)
        if model not in BASELINE_BY_MODEL:
            return run_python("benchmarks/peer.py", "infer", checkpoint, image_directory, output)
        settings = (
            f"checkpoint={checkpoint}",
            f"input={image_directory}",
            f"output={output}",
            f"device={self.device}",
        )
        return run_python("infer.py", *settings, environment=environment)

    def compare_training(self, name: str, model: str) -> None:
        (checkpoint, usage), (_, baseline_usage) = (
            self.train_model(name, method) for method in (model, BASELINE_BY_MODEL[model])
        )
        print_row(f"{name}, {model}: train.py", usage, baseline_usage, format_stage_times(checkpoint))

    def compare_inference(self, name: str, model: str, image_count: int) -> None:
        usages = (
            self.time_inference(name, method, image_count) for method in (model, BASELINE_BY_MODEL[model])
        )
        print_row(f"{name}, {model}: infer.py, {image_count} image{'s' * (image_count > 1)}", *usages)

    def time_field(self, name: str) -> None:
        arguments = self.train_model(name, "hybrid")[0], self.prepare_images(name, IMAGE_COUNT_BY_INPUT[name])
        print_row(f"{name}: RandomField, one core", call_in_subprocess(calls.time_field, *arguments))


def format_stage_times(checkpoint: Path) -> str:
    seconds = json.loads(checkpoint.with_name("metrics.json").read_bytes())["seconds"]
    return ", ".join(
        f"{stage} {stage_seconds:.1f}" for stage, stage_seconds in seconds.items() if stage != "total"
    )


def call_function(module_name: str, function_name: str, *arguments: Any) -> Any:
    """Import `module_name` and call its `function_name`, so that the parent process never imports torch."""
    return getattr(import_module(module_name), function_name)(*arguments)


def benchmark_baselines(runner: BenchmarkRunner, options: argparse.Namespace) -> None:
    """Time the Python API against the baselines, on five training and six test images."""
    time_task = cache(partial(call_in_subprocess, calls.time_task, runner.data_directory))
    for name, (model, budget, baseline) in product(options.sets, API_COMPARISONS):
        if model in options.models and budget in options.budgets:
            usages = time_task(name, budget, model), time_task(name, budget, baseline)
            for step, usage, baseline_usage in zip(("training", "an image"), *usages, strict=True):
                print_row(f"{name}, {budget}, {model} beside {baseline}: {step}", usage, baseline_usage)


def benchmark_commands(runner: BenchmarkRunner, options: argparse.Namespace) -> None:
    for name, image_counts in (
        ("camvid", (1, IMAGE_COUNT_BY_INPUT["camvid"])),
        ("corel", (THROUGHPUT_IMAGE_COUNT,)),
    ):
        runner.compare_training(name, "hybrid")
        for image_count in image_counts:
            runner.compare_inference(name, "hybrid", image_count)


def benchmark_ranks(runner: BenchmarkRunner, options: argparse.Namespace) -> None:
    """Time the commands under torchrun on two ranks. The baseline is the same command in one process."""
    launcher = "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"
    (checkpoint, training_usage), image_count = (
        runner.train_model("camvid", "hybrid"),
        IMAGE_COUNT_BY_INPUT["camvid"],
    )
    training_settings = "dataset=folder", f"dataset.root={runner.prepare_training_data('camvid')}"
    inference_settings = f"checkpoint={checkpoint}", f"input={runner.prepare_images('camvid', image_count)}"
    for script, settings, baseline_usage in (
        ("train.py", training_settings, training_usage),
        ("infer.py", inference_settings, runner.time_inference("camvid", "hybrid", image_count)),
    ):
        output = tempfile.mkdtemp(dir=runner.work_directory)
        usage = run_python(*launcher, script, *settings, f"device={runner.device}", f"output={output}")
        print_row(f"camvid, hybrid: {script} on two ranks, beside one process", usage, baseline_usage)


def benchmark_contention(runner: BenchmarkRunner, options: argparse.Namespace) -> None:
    """Time train.py while another process occupies a core. The baseline is the same command on one thread."""
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy_process:
        try:
            usages = [
                run_small_job(runner, "train", environment) for environment in ({}, {"OMP_NUM_THREADS": "1"})
            ]
        finally:
            busy_process.kill()
    print_row("corel, hybrid: train.py on a busy machine, beside one thread", *usages)


def benchmark_fields(runner: BenchmarkRunner, options: argparse.Namespace) -> None:
    our_seconds, gco_seconds, energy_ratio = call_in_subprocess(call_function, "expansion", "run_benchmark")
    print_row(
        "expansion beside gco, one core",
        ResourceUsage(our_seconds, 0),
        ResourceUsage(gco_seconds, 0),
        f"energy ×{energy_ratio:.4f}",
    )
    runner.time_field("camvid")


def benchmark_field_learning(runner: BenchmarkRunner, options: argparse.Namespace) -> None:
    print_row(
        "camvid, all images: learning the field, beside one thread",
        *call_in_subprocess(calls.time_field_learning, runner.data_directory),
    )


def benchmark_inputs(runner: BenchmarkRunner, options: argparse.Namespace) -> None:
    for name in options.inputs:
        for model in options.models:
            runner.compare_training(name, model)
            max_image_count = (
                IMAGE_COUNT_BY_INPUT[name] if model == "hybrid" else min(20, IMAGE_COUNT_BY_INPUT[name])
            )
            for images in dict.fromkeys(
                [
                    1,
                    max_image_count,
                    *([THROUGHPUT_IMAGE_COUNT] if (name, model) == ("corel", "hybrid") else []),
                ]
            ):
                runner.compare_inference(name, model, images)
            if max_image_count > 1:
                (checkpoint, _) = runner.train_model(name, model)
                (baseline_checkpoint, _) = runner.train_model(name, BASELINE_BY_MODEL[model])
                images = runner.prepare_images(name, max_image_count)
                usage = call_in_subprocess(calls.time_segmenter, checkpoint, images, runner.device)
                print_row(
                    f"{name}, {model}: Segmenter",
                    usage,
                    call_in_subprocess(calls.time_baseline, baseline_checkpoint, images),
                )
        runner.time_field(name)


def benchmark_compilation(runner: BenchmarkRunner, options: argparse.Namespace) -> None:
    """Time kernel compilation, as the difference between a run with empty caches and a second run."""
    for command in "train", "infer":
        cache_directory = tempfile.mkdtemp(dir=runner.work_directory)
        run = partial(
            run_small_job,
            runner,
            command,
            {"NUMBA_CACHE_DIR": cache_directory, "TRITON_CACHE_DIR": cache_directory},
        )
        cold_usage, warm_usage = run(), run()
        print_row(
            f"compiling for {command}.py, once",
            ResourceUsage(cold_usage.seconds - warm_usage.seconds, cold_usage.peak_gib),
        )


def run_small_job(runner: BenchmarkRunner, command: str, environment: dict[str, str]) -> ResourceUsage:
    if command == "infer":
        return runner.segment_images(
            "hybrid",
            runner.train_model("corel", "hybrid")[0],
            runner.prepare_images("corel", 1),
            **environment,
        )
    settings = (
        "dataset=folder",
        f"dataset.root={runner.prepare_training_data('corel')}",
        f"device={runner.device}",
    )
    return run_python(
        "train.py",
        *settings,
        f"output={runner.work_directory / 'first'}",
        "overwrite=true",
        environment=environment,
    )


def benchmark_gpu(runner: BenchmarkRunner, options: argparse.Namespace) -> None:
    """Time boosting, training and inference on all of CamVid. This also runs on a CPU, slowly."""
    for search, seconds in call_in_subprocess(
        call_function, "boosting", "time_search_modes", runner.data_directory, runner.device, options.rounds
    ).items():
        print_row(f"{options.rounds} {search} rounds at stride 5", ResourceUsage(seconds, 0))
    for model in options.models:
        training_count = None if model == "hybrid" else TRAINING_IMAGE_COUNT
        checkpoint, usage = runner.train_model("camvid", model, training_count)
        print_row(
            f"train.py, {model}, {training_count or 'all'} images", usage, note=format_stage_times(checkpoint)
        )
    if "hybrid" not in options.models:
        return
    single_usage, batch_usage = (
        runner.time_inference("camvid", "hybrid", image_count, None)
        for image_count in (1, THROUGHPUT_IMAGE_COUNT)
    )
    images_per_second = (THROUGHPUT_IMAGE_COUNT - 1) / (batch_usage.seconds - single_usage.seconds)
    print_row(
        f"infer.py, hybrid, {THROUGHPUT_IMAGE_COUNT} images",
        batch_usage,
        note=f"{images_per_second:.1f} images a second after the first",
    )


def main() -> None:
    default_parts = {
        "peers": benchmark_baselines,
        "commands": benchmark_commands,
        "ranks": benchmark_ranks,
        "busy": benchmark_contention,
        "compiling": benchmark_compilation,
        "fields": benchmark_fields,
        "learning": benchmark_field_learning,
    }
    parts = default_parts | {"inputs": benchmark_inputs, "gpu": benchmark_gpu}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(default_parts))
    parser.add_argument(
        "--sets", nargs="+", default=["dsb2018", "magnetic_tile", "uhcs", "dubai"], help="for the part peers"
    )
    parser.add_argument("--budgets", nargs="+", default=["scribbles", "few"], help="for the part peers")
    parser.add_argument(
        "--inputs", nargs="+", choices=IMAGE_COUNT_BY_INPUT, default=list(IMAGE_COUNT_BY_INPUT)
    )
    parser.add_argument(
        "--models",
        nargs="+",
        choices=BASELINE_BY_MODEL,
        help="by default all, or hybrid and dino for the part gpu",
    )
    parser.add_argument("--device", help="by default cuda for the part gpu, and otherwise cpu")
    parser.add_argument("--rounds", type=int, default=DEFAULT_ROUND_COUNT, help="for the part gpu")
    parser.add_argument("--keep", type=Path, help="a directory in which to keep the inputs and the models")
    options = parser.parse_args()
    options.models = options.models or (
        ["hybrid", "dino"] if "gpu" in options.parts else list(BASELINE_BY_MODEL)
    )
    with tempfile.TemporaryDirectory() as temporary_directory:
        device = options.device or ("cuda" if "gpu" in options.parts else "cpu")
        runner = BenchmarkRunner(
            options.data.resolve(), (options.keep or Path(temporary_directory)).resolve(), device
        )
        run_small_job(runner, "train", {})  # Fills the caches of compiled kernels.
        print("| job | seconds | GiB | peer's seconds | peer's GiB | times as fast | |\n" + "|---" * 7 + "|")
        for name in options.parts:
            parts[name](runner, options)


if __name__ == "__main__":
    main()
