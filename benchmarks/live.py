"""Speed and accuracy of interactive painting, compared with Convpaint and a forest with cached features.

python benchmarks/live.py DATA latency|opening|accuracy|corrections [--methods hybrid forest] [--sets vnc]
"""

import argparse
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import product
from pathlib import Path
from statistics import mean, median

import numpy as np
import skimage.measure
import torch
from accuracy import DOMAIN_DATASETS, load_task
from convpaint import LiveConvpaint
from forest import LiveForest
from PIL import Image
from timing import call_in_subprocess
from torch import Tensor
from user import PaintingTool, simulate_session

import jcas_torch
from jcas_torch import UNLABELLED
from jcas_torch.io.image import find_images
from jcas_torch.metrics import confusion, mean_iou
from jcas_torch.napari_plugin.scribble_store import read_image_array
from jcas_torch.utils.sequences import LazySequence

MAX_CROP_SIZE = 512
"""The maximum height and width of the centre crop on which the simulated user paints."""


def make_live_tool(model: str, image: np.ndarray) -> PaintingTool:
    live = jcas_torch.LiveSegmenter([image], model)

    def learn_and_predict_labels(strokes: np.ndarray) -> np.ndarray:
        live.learn(0, strokes)
        return live.predict(0)

    return learn_and_predict_labels


PRESET_NAMES = "hybrid", "dino"
TOOL_FACTORIES: dict[str, Callable[[np.ndarray], PaintingTool]] = {
    **{name: partial(make_live_tool, name) for name in PRESET_NAMES},
    "forest": LiveForest,
    "convpaint_vgg": partial(LiveConvpaint, "vgg"),
    "convpaint_dino": partial(LiveConvpaint, "dinov2"),
}


def as_array(image: Tensor) -> np.ndarray:
    """Convert a C×H×W `image` in [0, 1] to H×W×C uint8."""
    return image.mul(255).round().byte().permute(1, 2, 0).contiguous().numpy()


def crop_centre(image: Tensor, mask: Tensor, crop_size: int) -> tuple[np.ndarray, np.ndarray]:
    rows, columns = (
        slice(max(0, (length - crop_size) // 2), (length + crop_size) // 2) for length in mask.shape
    )
    return as_array(image[:, rows, columns]), mask[rows, columns].byte().numpy()


def list_classes(ground_truth: np.ndarray) -> np.ndarray:
    return np.unique(ground_truth[ground_truth != UNLABELLED])


@contextmanager
def record_time(timings: list[tuple[float, float]]) -> Iterator[None]:
    """Append the wall time and CPU time of the `with` block to `timings`."""
    wall_start, cpu_start = time.perf_counter(), time.process_time()
    yield
    timings.append((time.perf_counter() - wall_start, time.process_time() - cpu_start))


def benchmark_corrections(
    data_directory: Path, dataset_names: Sequence[str], methods: Sequence[str], image_ranks: Sequence[int]
) -> None:
    """Print the mIoU on the painted image. `image_ranks` index test images by descending class count."""
    print(
        f"{'set':15}{'image':7}{'method':16}"
        + "".join(f"{correction_count:6}" for correction_count in range(0, 21, 5))
    )
    curves: dict[str, list[list[float]]] = {method: [] for method in methods}
    for rank, name in product(image_ranks, dataset_names):
        images = [crop_centre(*pair, MAX_CROP_SIZE) for pair in load_task(data_directory, name, "few").test]
        image, ground_truth = sorted(images, key=lambda pair: -len(list_classes(pair[1])))[rank]
        for method in methods:
            # Nothing is timed here, so Convpaint may cache its features.
            tool = TOOL_FACTORIES[method](
                image, **({"cache_features": True} if method.startswith("convpaint") else {})
            )
            predictions = list(simulate_session(tool, ground_truth, 20))[::5]
            curves[method].append([compute_image_iou(ground_truth, labels) for labels in predictions])
            print(
                f"{name:15}{rank:<7}{method:16}" + "".join(f"{x:6.1f}" for x in curves[method][-1]),
                flush=True,
            )
    for method, method_curves in curves.items():
        print(f"{'mean':22}{method:16}" + "".join(f"{x:6.1f}" for x in np.mean(method_curves, 0)))


def compute_image_iou(ground_truth: np.ndarray, labels: np.ndarray) -> float:
    """Return the mean IoU over the classes present in `ground_truth`."""
    is_labelled = ground_truth != UNLABELLED
    pairs = ((ground_truth == label, (labels == label) & is_labelled) for label in list_classes(ground_truth))
    return 100 * mean(
        (expected & predicted).sum() / (expected | predicted).sum() for expected, predicted in pairs
    )


def benchmark_accuracy(data_directory: Path, dataset_names: Sequence[str], methods: Sequence[str]) -> None:
    """Print the test mIoU from the scribbles of accuracy.py, added all at once and one stroke at a time."""
    print(f"{'set':15}{'method':16}at once  one by one")
    for method in methods:
        scores = []
        for name in dataset_names:
            task = load_task(data_directory, name, "scribbles")
            train, test = list(task.train), list(task.test)
            live = jcas_torch.LiveSegmenter([as_array(image) for image, _ in train + test], method, memory=3)
            strokes, num_classes = [(mask + 1).byte().numpy() for _, mask in train], len(task.legend.names)
            for index, image_strokes in enumerate(strokes):
                live.learn(index, image_strokes)
            batch_miou = compute_test_iou(live, test, num_classes)
            for index, image_strokes in enumerate(strokes):
                live.learn(index, np.zeros_like(image_strokes))
            for index, image_strokes in enumerate(strokes):
                for accumulated_strokes in accumulate_strokes(image_strokes):
                    live.learn(index, accumulated_strokes)
                    live.predict(index, np.s_[:1, :1])
            scores.append((batch_miou, compute_test_iou(live, test, num_classes)))
            print(f"{name:15}{method:16}{scores[-1][0]:7.1f}{scores[-1][1]:12.1f}", flush=True)
        print(f"{'mean':15}{method:16}" + "{:7.1f}{:12.1f}".format(*np.mean(scores, 0)))


def compute_test_iou(
    live: "jcas_torch.LiveSegmenter", test: Sequence[tuple[Tensor, Tensor]], num_classes: int
) -> float:
    """Return the mIoU on `test`, whose images must be the last ones open in `live`."""
    labels = (torch.from_numpy(live.predict(index)).long() - 1 for index in range(-len(test), 0))
    return mean_iou(
        sum(
            confusion(mask, predicted, num_classes) for (_, mask), predicted in zip(test, labels, strict=True)
        )
    )


def accumulate_strokes(strokes: np.ndarray) -> Iterator[np.ndarray]:
    """Yield the accumulated `strokes`, adding one connected component at a time from top to bottom."""
    component_ids, component_count = skimage.measure.label(strokes, return_num=True)
    return (np.where(component_ids <= last_id, strokes, 0) for last_id in range(1, component_count + 1))


def benchmark_latency(data_directory: Path, methods: Sequence[str], crop_sizes: Sequence[int]) -> None:
    """Print the median seconds for corrections 11 to 15 on a slice of vnc, and for undoing the last three.

    Convpaint is timed on one correction only.
    """
    print(f"{'side':6}{'method':16}{'wall':>10}{'processor':>10}{'undo: wall':>12}{'processor':>10}")
    for crop_size in crop_sizes:
        image, ground_truth = crop_centre(*load_task(data_directory, "vnc", "few").train[0], crop_size)
        stroke_history = simulate_strokes(image, ground_truth, 15)[10:]
        for method in methods:
            tool, correction_timings, undo_timings = TOOL_FACTORIES[method](image), [], []
            tool(stroke_history[0])
            for strokes in stroke_history[1:2] if method.startswith("convpaint") else stroke_history[1:]:
                with record_time(correction_timings):
                    tool(strokes)
            for strokes in stroke_history[-2:-5:-1] if method in PRESET_NAMES else ():
                with record_time(undo_timings):
                    tool(strokes)
            medians = (
                median(seconds)
                for timings in (correction_timings, undo_timings)
                for seconds in zip(*timings, strict=True)
            )
            print(
                f"{crop_size:<6}{method:16}" + "".join(f"{seconds:10.2f}" for seconds in medians), flush=True
            )


def simulate_strokes(image: np.ndarray, ground_truth: np.ndarray, correction_count: int) -> list[np.ndarray]:
    """Return the accumulated strokes at each step of a simulated session with the `hybrid` preset."""
    stroke_history, hybrid = [], TOOL_FACTORIES["hybrid"](image)

    def record_strokes(strokes: np.ndarray) -> np.ndarray:
        stroke_history.append(strokes)
        return hybrid(strokes)

    list(simulate_session(record_strokes, ground_truth, correction_count))
    return stroke_history


def benchmark_startup(data_directory: Path, dataset_names: Sequence[str], methods: Sequence[str]) -> None:
    """Print the seconds from opening a directory to the first prediction, in a new process after imports."""
    print(f"{'set':15}{'method':16}painted images  wall  processor")
    for name, method, painted_count in product(dataset_names, methods, (1, 5)):
        wall_seconds, cpu_seconds = call_in_subprocess(
            time_first_prediction, data_directory / name, method, painted_count
        )
        print(f"{name:15}{method:16}{painted_count:14}{wall_seconds:6.1f}{cpu_seconds:11.1f}", flush=True)


def time_first_prediction(directory: Path, model: str, painted_count: int) -> tuple[float, float]:
    """Time opening all images in `directory`, learning strokes on `painted_count` and predicting one."""
    segmenter_class, timings = jcas_torch.LiveSegmenter, []
    with record_time(timings):
        paths = find_images(directory / "images")
        live = segmenter_class(LazySequence(lambda path: read_image_array(path)[0], paths), model)
        for path in sorted((directory / "few/strokes").iterdir())[:painted_count]:
            live.learn(
                index := [image_path.stem for image_path in paths].index(path.stem),
                np.array(Image.open(path)),
            )
        live.predict(index)
    return timings[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path, help="a directory with a subdirectory for each dataset")
    parser.add_argument("measure", choices=["latency", "opening", "accuracy", "corrections"])
    parser.add_argument("--sets", nargs="+", choices=DOMAIN_DATASETS, default=DOMAIN_DATASETS)
    parser.add_argument("--methods", nargs="+", choices=TOOL_FACTORIES, default=TOOL_FACTORIES)
    parser.add_argument("--images", nargs="+", type=int, default=[0], help="ranks of the images to correct")
    parser.add_argument("--sides", nargs="+", type=int, default=[512, 1024], help="crop sizes for latency")
    arguments = parser.parse_args()
    data_directory, dataset_names, methods = arguments.data, arguments.sets, arguments.methods
    if arguments.measure == "latency":
        benchmark_latency(data_directory, methods, arguments.sides)
    elif arguments.measure == "corrections":
        benchmark_corrections(data_directory, dataset_names, methods, arguments.images)
    else:
        run_benchmark = benchmark_startup if arguments.measure == "opening" else benchmark_accuracy
        run_benchmark(data_directory, dataset_names, [method for method in methods if method in PRESET_NAMES])


if __name__ == "__main__":
    main()
