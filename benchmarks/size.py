"""Time and peak memory on large inputs, and the effect of tiling on the labels.

python benchmarks/size.py DATA [--parts mosaic agreement training tenfold slide features] [--models hybrid]

Each time and memory figure measures train.py or infer.py in a separate process. Further arguments,
such as model.memory=4, are passed to train.py.
"""

import argparse
import math
import tempfile
import time
from itertools import product
from pathlib import Path

from inputs import (
    FILE_KINDS,
    copy_labelled_images,
    load_dataset,
    write_synthetic_dataset,
    write_synthetic_file,
    write_synthetic_slide,
)
from timing import call_in_subprocess, run_python

TRAINING_IMAGE_SIZE = 320, 320
"""The height and width of a synthetic training image."""

SMALL_PIXEL_COUNT = 100_000

CHECK_PROGRAM = "from jcas_torch.cli.main import launch_check; launch_check()"


def run_script(name: str, title: str | None, *arguments: str) -> float:
    """Run the script `name`, print its resource usage if `title` is given, and return its CPU seconds."""
    seconds, peak_gib, cpu_seconds = run_python(
        *(["-c", CHECK_PROGRAM] if name == "check" else [f"{name}.py"]), *arguments
    )
    if title:
        print(
            f"{title}: {peak_gib:.2f} GiB, {seconds:.0f} s, {cpu_seconds:.0f} s of processor time", flush=True
        )
    return cpu_seconds


def train_model(
    data_directory: Path, model: str, options: argparse.Namespace, title: str | None = None
) -> tuple[Path, float]:
    output = data_directory.with_name(f"{data_directory.name}-{model}")
    arguments = "dataset=folder", f"dataset.root={data_directory}", f"model={model}", f"output={output}"
    return output / "model.safetensors", run_script("train", title, *arguments, *options.settings)


def compute_square_size(megapixels: int) -> tuple[int, int]:
    size = math.isqrt(megapixels * 10**6)
    return size, size


def compare_tiling(checkpoint: Path, data_directory: Path) -> str:
    """Compare tiled and untiled predictions on a mosaic of 4×4 validation images."""
    import torch

    from jcas_torch import UNLABELLED, Segmenter
    from jcas_torch.geometry import Tiling

    model, scenes = Segmenter.load(checkpoint), list(load_dataset(data_directory, "camvid").val[::6][:16])
    image, mask = (
        torch.cat([torch.cat(tensors[row::4], -1) for row in range(4)], -2)
        for tensors in zip(*scenes, strict=True)
    )
    tiled, model.tiling = model(image[None])[0], Tiling(max(mask.shape))
    untiled = model(image[None])[0]
    accuracies = (100 * (labels == mask)[mask != UNLABELLED].float().mean() for labels in (tiled, untiled))
    return "{:.2f} % agree; {:.2f} % right in tiles, {:.2f} % whole".format(
        100 * (tiled == untiled).float().mean(), *accuracies
    )


def benchmark_mosaic(work_directory: Path, options: argparse.Namespace) -> None:
    for num_classes in options.classes:
        data_directory = work_directory / f"scenes{num_classes}"
        mosaic_directory = work_directory / f"mosaic{num_classes}"
        call_in_subprocess(
            write_synthetic_dataset, data_directory, num_classes, TRAINING_IMAGE_SIZE, range(6)
        )
        call_in_subprocess(
            write_synthetic_dataset,
            mosaic_directory,
            num_classes,
            compute_square_size(options.megapixels),
            [99],
        )
        for model in options.models:
            title = f"{model}, segmenting {options.megapixels} megapixels of {num_classes} classes"
            checkpoint = train_model(data_directory, model, options)[0]
            output = work_directory / f"out{num_classes}{model}"
            run_script(
                "infer",
                title,
                f"checkpoint={checkpoint}",
                f"input={mosaic_directory / 'images'}",
                f"output={output}",
            )


def benchmark_agreement(work_directory: Path, options: argparse.Namespace) -> None:
    call_in_subprocess(copy_labelled_images, work_directory / "few", options.data, "camvid", 12)
    for model in options.models:
        print(
            f"{model}:",
            call_in_subprocess(
                compare_tiling, train_model(work_directory / "few", model, options)[0], options.data
            ),
            flush=True,
        )


def benchmark_training(work_directory: Path, options: argparse.Namespace) -> None:
    call_in_subprocess(
        write_synthetic_dataset,
        work_directory / "large",
        max(options.classes),
        compute_square_size(options.megapixels),
        [99],
    )
    for model in options.models:
        train_model(
            work_directory / "large", model, options, f"{model}, training on {options.megapixels} megapixels"
        )


def benchmark_scaling(work_directory: Path, options: argparse.Namespace) -> None:
    for repeat_count in 1, 10:
        call_in_subprocess(
            copy_labelled_images,
            work_directory / f"camvid{repeat_count}",
            options.data,
            "camvid",
            options.images,
            repeat_count,
        )
    for model in options.models:
        base_seconds, tenfold_seconds = (
            train_model(work_directory / f"camvid{n}", model, options, f"{model}, {n}× CamVid")[1]
            for n in (1, 10)
        )
        print(f"{model}: ten times the images take {tenfold_seconds / base_seconds:.1f} times the CPU time")


def benchmark_slide(work_directory: Path, options: argparse.Namespace) -> None:
    call_in_subprocess(
        write_synthetic_slide, work_directory / "slide", compute_square_size(options.megapixels)[0]
    )
    for model in options.models:
        title = f"{model}, a slide of {options.megapixels} megapixels"
        image_directory = work_directory / "slide/images"
        checkpoint, _ = train_model(work_directory / "slide", model, options, f"{title}, training")
        arguments = (
            f"checkpoint={checkpoint}",
            f"input={image_directory}",
            f"output={work_directory / f'slide-out-{model}'}",
        )
        run_script("infer", f"{title}, segmenting", *arguments)


def time_file_labelling(checkpoint: Path, image_directory: Path, warm_up_directory: Path) -> float:
    """Return the CPU seconds of `Segmenter.label_file`, after a call on another file."""
    from jcas_torch import Segmenter

    model = Segmenter.load(checkpoint)
    model.label_file(*warm_up_directory.iterdir())
    start = time.process_time()
    model.label_file(*image_directory.iterdir())
    return time.process_time() - start


def benchmark_features(work_directory: Path, options: argparse.Namespace) -> None:
    """Time each step from training to checked areas, on a small and a large file of each kind."""
    for kind, model in product(FILE_KINDS, options.models):
        call_in_subprocess(
            write_synthetic_file, training := work_directory / kind, kind, SMALL_PIXEL_COUNT, 0
        )
        checkpoint, _ = train_model(training, model, options, f"{model}, {kind}, training")
        for pixel_count in SMALL_PIXEL_COUNT, options.megapixels * 10**6:
            root = work_directory / f"{kind}{pixel_count}"
            call_in_subprocess(write_synthetic_file, root, kind, pixel_count, 1)
            title, images, output = (
                f"{model}, {kind} of {pixel_count:,} pixels",
                root / "images",
                root / model,
            )
            arguments = [f"checkpoint={checkpoint}", f"input={images}", f"output={output}"]
            # Each later command keeps the mask, so it times only what its settings add.
            for settings in "", "objects=true split=true", "outlines=geojson overlays=true":
                arguments += settings.split()
                run_script("infer", f"{title}, infer.py {settings}".strip(), *arguments)
            run_script("check", f"{title}, jcas-check", f"results={output}", f"masks={root / 'masks'}")
            seconds = call_in_subprocess(time_file_labelling, checkpoint, images, training / "images")
            print(f"{title}, label_file: {seconds:.2f} s of processor time", flush=True)


def main() -> None:
    parts = {
        "mosaic": benchmark_mosaic,
        "agreement": benchmark_agreement,
        "training": benchmark_training,
        "tenfold": benchmark_scaling,
        "slide": benchmark_slide,
        "features": benchmark_features,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=lambda path: Path(path).resolve(), help="the parent directory of camvid")
    parser.add_argument("settings", nargs="*")
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--models", nargs="+", default=["hybrid"])
    parser.add_argument("--classes", nargs="+", type=int, default=[2, 21])
    parser.add_argument("--megapixels", type=int, default=100)
    parser.add_argument("--images", type=int, help="how many of CamVid's images to repeat; by default all")
    parser.add_argument("--keep", type=Path, help="a directory in which to keep the data and the models")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        for name in options.parts:
            parts[name]((options.keep or Path(temporary_directory)).resolve(), options)


if __name__ == "__main__":
    main()
