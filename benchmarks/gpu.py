"""Check jcas-torch on a GPU within a time limit: tests, agreement of masks with the CPU, and speed.

python benchmarks/gpu.py DATA [--parts tests masks benchmarks] [--minutes 9] [key=value ...]

DATA contains any of graz02, vnc and monuseg, and camvid and corel for the benchmarks.
Settings are passed to train.py.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

REPOSITORY_ROOT = Path(__file__).resolve().parents[1]

MIN_AGREEMENT_PERCENT = 99.5
"""The minimum percentage of pixels on which one model's masks must agree between devices."""

GPU_TEST_PATHS = "boosting features field interactive reporting runtime training unary test_devices.py"
"""Relative to tests/. The other tests import optional packages, which a GPU machine may lack."""

MAX_MIOU_GAP = 5
"""The maximum mIoU deficit of the GPU-trained model. Rounding changes the learners, as a new seed would."""

FIND_GPU_SCRIPT = """
import sys
try:
    import torch
except ImportError:
    sys.exit(f"error: {sys.executable} has no torch; run `make test` first, or set GPU_PYTHON")
if not torch.cuda.is_available():
    sys.exit(f"error: torch {torch.__version__} finds no GPU, and this check needs one")
print(f"{torch.cuda.get_device_name(sys.argv[1])}, torch {torch.__version__}")
"""


@dataclass(frozen=True)
class DatasetSpec:
    config: str
    train_list: str
    test_list: str
    image_pattern: str
    """The glob pattern of an image file, with `{}` for its stem."""


DATASET_SPECS = {
    "graz02": DatasetSpec("graz02", "cars_train.txt", "cars_test.txt", "cars/{}.image.*"),
    "vnc": DatasetSpec("folder", "train.txt", "test.txt", "images/{}.*"),
    "monuseg": DatasetSpec("folder", "train.txt", "test.txt", "images/{}.*"),
}


class CheckFailedError(Exception):
    """A step of the check failed. The message gives the reason."""


@dataclass(frozen=True)
class GpuCheck:
    options: argparse.Namespace
    work_directory: Path
    deadline: float

    def run_python(self, *arguments: object, quiet: bool = False) -> None:
        """Run Python in the repository, which need not be installed, until it exits or `deadline` passes."""
        command = [sys.executable, "-u", *map(str, arguments)]
        search_path = os.pathsep.join(filter(None, [str(REPOSITORY_ROOT), os.environ.get("PYTHONPATH")]))
        child = subprocess.Popen(
            command,
            cwd=REPOSITORY_ROOT,
            # Temporary files of a killed command are removed with the work directory.
            env=os.environ | {"PYTHONPATH": search_path, "TMPDIR": str(self.work_directory)},
            stdout=subprocess.DEVNULL if quiet else None,
            start_new_session=True,
        )
        try:
            status = child.wait(self.deadline - time.monotonic())
        finally:
            with suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)  # This also kills its child processes.
            child.wait()
        if status:
            raise CheckFailedError(f"status {status} from {' '.join(command[2:])}")

    def run_tests(self) -> str:
        # Cross-compilation needs no GPU, and `make test` covers it.
        test_filter = "(cuda or triton) and not kernels_compile"
        test_paths = [f"tests/{name}" for name in GPU_TEST_PATHS.split()]
        self.run_python("-m", "pytest", "-q", *test_paths, "-k", test_filter)
        return "passed"

    def compare_masks(self, name: str) -> str:
        """Train on each device, then run the GPU-trained model on each and compare the masks."""
        dataset, work_directory = DATASET_SPECS[name], self.work_directory / name
        data_directory, image_directory = link_subset(
            dataset, self.options.data / name, work_directory, self.options.images
        )
        devices = {"gpu": self.options.device, "cpu": "cpu"}
        training_arguments = (
            f"dataset={dataset.config}",
            f"dataset.root={data_directory}",
            *self.options.settings,
        )
        inference_arguments = (
            f"checkpoint={work_directory / 'gpu/model.safetensors'}",
            f"input={image_directory}",
        )
        miou = {}
        for role, device in devices.items():
            print(f"Training and segmenting on {device}", flush=True)
            output = work_directory / role
            self.run_python(
                "train.py", *training_arguments, f"output={output}", f"device={device}", quiet=True
            )
            self.run_python(
                "infer.py", *inference_arguments, f"output={output}", f"device={device}", quiet=True
            )
            miou[role] = json.loads((output / "metrics.json").read_bytes())["test"]["full"]["miou"]
        agreement_percent = compute_agreement(work_directory / "gpu/masks", work_directory / "cpu/masks")
        summary = (
            f"one model's masks agree on {agreement_percent:.2f} % of pixels; "
            f"mIoU {miou['gpu']:.1f} trained on {devices['gpu']}, {miou['cpu']:.1f} on cpu"
        )
        if agreement_percent < MIN_AGREEMENT_PERCENT or miou["gpu"] < miou["cpu"] - MAX_MIOU_GAP:
            raise CheckFailedError(
                f"{summary}; the limits are {MIN_AGREEMENT_PERCENT} % and {MAX_MIOU_GAP} points"
            )
        return f"passed: {summary}"

    def run_benchmarks(self) -> str:
        if missing := [name for name in ("camvid", "corel") if not (self.options.data / name).is_dir()]:
            return f"skipped: {self.options.data} has no {' or '.join(missing)}"
        arguments = "--parts", "gpu", "--device", self.options.device, "--models", *self.options.models
        try:
            self.run_python("benchmarks/speed.py", self.options.data, *arguments)
        except subprocess.TimeoutExpired:
            return "stopped at the time limit; the rows above are those that finished"
        return "finished"


def link_subset(
    dataset: DatasetSpec, source_directory: Path, work_directory: Path, image_count: int
) -> tuple[Path, Path]:
    """Return a symlinked copy of `dataset`, with up to `image_count` images a split, and its test images."""
    data_directory, image_directory = work_directory / "data", work_directory / "photos"
    data_directory.mkdir(parents=True)
    image_directory.mkdir()
    for path in source_directory.iterdir():
        if path.name in (dataset.train_list, dataset.test_list):
            stems = path.read_text().split()
            step = max(1, len(stems) // image_count)
            (data_directory / path.name).write_text("\n".join(stems[::step][:image_count]))
        else:
            (data_directory / path.name).symlink_to(path)
    for stem in (data_directory / dataset.test_list).read_text().split():
        for image_path in source_directory.glob(dataset.image_pattern.format(stem)):
            (image_directory / image_path.name).symlink_to(image_path)
    return data_directory, image_directory


def compute_agreement(first_directory: Path, second_directory: Path) -> float:
    """Return the percentage of equal pixels between two directories of masks."""
    # Imported lazily, so that a Python without these packages prints the error in FIND_GPU_SCRIPT.
    import numpy as np
    from PIL import Image

    equal_count = pixel_count = 0
    for path in first_directory.iterdir():
        with Image.open(path) as first_mask, Image.open(second_directory / path.name) as second_mask:
            equal_count += np.count_nonzero(np.asarray(first_mask) == np.asarray(second_mask))
            pixel_count += first_mask.width * first_mask.height
    return 100 * equal_count / pixel_count


def parse_arguments() -> argparse.Namespace:
    parts = ["tests", "masks", "benchmarks"]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=lambda text: Path(text).resolve())
    parser.add_argument("settings", nargs="*", default=[])
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--minutes", type=float, default=9, help="the time limit for everything")
    parser.add_argument("--images", type=int, default=10, help="the number of training and of test images")
    parser.add_argument(
        "--models", nargs="+", default=["hybrid"], help="presets to time; dino needs a download"
    )
    parser.add_argument("--device", default="cuda", help="the device to compare with the CPU")
    return parser.parse_intermixed_args()


def plan_steps(check: GpuCheck) -> dict[str, Callable[[], str]]:
    """Return the steps by name. The benchmarks run last, since they may use all the remaining time."""
    options, steps = check.options, {}
    if "tests" in options.parts:
        steps["tests"] = check.run_tests
    if "masks" in options.parts:
        available_datasets = [name for name in DATASET_SPECS if (options.data / name).is_dir()]
        if not available_datasets:
            sys.exit(f"error: {options.data} has none of {', '.join(DATASET_SPECS)}; set DATA=DIRECTORY")
        steps |= {name: partial(check.compare_masks, name) for name in available_datasets}
    if "benchmarks" in options.parts:
        steps["benchmarks"] = check.run_benchmarks
    return steps


def main() -> None:
    options = parse_arguments()
    deadline = time.monotonic() + 60 * options.minutes
    if options.device != "cpu" and subprocess.call([sys.executable, "-c", FIND_GPU_SCRIPT, options.device]):
        sys.exit(1)
    outcomes = {}
    with tempfile.TemporaryDirectory() as work_directory:
        for name, step in plan_steps(GpuCheck(options, Path(work_directory), deadline)).items():
            print(f"\n== {name}", flush=True)
            try:
                outcomes[name] = step()
            except CheckFailedError as failure:
                outcomes[name] = f"FAILED: {failure}"
            except subprocess.TimeoutExpired:
                outcomes[name] = f"FAILED: not done within {options.minutes:g} minutes"
            print(outcomes[name], flush=True)
    print("\n== summary")
    for name, outcome in outcomes.items():
        print(f"{name}: {outcome}")
    sys.exit(any(outcome.startswith("FAILED") for outcome in outcomes.values()))


if __name__ == "__main__":
    main()
