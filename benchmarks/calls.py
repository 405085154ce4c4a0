"""Timing of Python API calls after a warm-up. Run each function in a separate process."""

import resource
import time
from collections.abc import Callable, Sequence
from copy import deepcopy
from pathlib import Path
from typing import Any
from unittest.mock import patch

import peer
from timing import ResourceUsage

MAX_TIMED_IMAGES = 8
"""The maximum number of images on which a call is timed."""

UNARY_IMAGE_COUNT = 10


def _time_calls(function: Callable[[Any], object], items: Sequence[Any], warm_up_item: Any) -> ResourceUsage:
    function(warm_up_item)
    start = time.perf_counter()
    for item in items:
        function(item)
    peak_gib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    return ResourceUsage((time.perf_counter() - start) / len(items), peak_gib)


def _read_images(directory: Path) -> list[Any]:
    return [peer.read_rgb_image(path) for path in sorted(directory.iterdir())[:MAX_TIMED_IMAGES]]


def _crop_for_warm_up(image: Any) -> Any:
    """Return a crop of `image` for warm-up, so that no cache holds the result for the full image."""
    return image[:400, 1:400].copy()


def time_segmenter(checkpoint: Path, image_directory: Path, device: str) -> ResourceUsage:
    """Time `model(image[None])`, one image at a time."""
    from pretrained import to_tensor

    from jcas_torch import Segmenter

    model, images = Segmenter.load(checkpoint).to(device), _read_images(image_directory)
    return _time_calls(lambda image: model(to_tensor(image)[None]), images, _crop_for_warm_up(images[0]))


def time_baseline(model_path: Path, image_directory: Path) -> ResourceUsage:
    images = _read_images(image_directory)
    return _time_calls(peer.load_model(model_path), images, _crop_for_warm_up(images[0]))


def time_task(
    data_directory: Path, name: str, budget: str, method: str
) -> tuple[ResourceUsage, ResourceUsage]:
    """Return the training cost and the per-image cost of one task of accuracy.py.

    A fit on a downsampled task first loads the code and weights.
    """
    from accuracy import BASELINE_METHODS, PRESET_METHODS, load_task

    task, fit = load_task(data_directory, name, budget), (PRESET_METHODS | BASELINE_METHODS)[method]
    task = task._replace(train=list(task.train))
    downsampled_pairs = [(image[:, ::6, ::6], mask[::6, ::6]) for image, mask in task.train]
    if method not in ("stypboost", "unet"):  # Their fixed step counts take far longer than loading.
        fit(task._replace(train=downsampled_pairs), 0)
    start = time.perf_counter()
    predict = fit(task, 0)
    training_cost = ResourceUsage(time.perf_counter() - start, 0)
    return training_cost, _time_calls(
        predict, [image for image, _ in task.test], downsampled_pairs[0][0]
    )._replace(peak_gib=0)


def time_field_learning(data_directory: Path) -> tuple[ResourceUsage, ResourceUsage]:
    """Time fitting the field's weights on all of CamVid's graphs: on all cores, then on one.

    The logits come from a unary of `UNARY_IMAGE_COUNT` of the images.
    """
    import torch
    from inputs import load_dataset

    from jcas_torch import RandomField, Segmenter
    from jcas_torch.field.model import FieldModel
    from jcas_torch.runtime.precision import use_full_precision

    fit, costs = FieldModel.fit, []

    def time_fit(*arguments: Any) -> None:
        for thread_count in torch.get_num_threads(), 1:
            torch.set_num_threads(thread_count)
            model, graphs, points, rng, *other_arguments = arguments
            start = time.perf_counter()
            fit(model, graphs, points, deepcopy(rng), *other_arguments)
            costs.append(ResourceUsage(time.perf_counter() - start, 0))

    dataset = load_dataset(data_directory, "camvid").train
    images, masks = zip(*dataset, strict=True)
    segmenter = Segmenter.preset().fit(dataset[:: -(-len(dataset) // UNARY_IMAGE_COUNT)])
    compute_logits = use_full_precision()(lambda image: segmenter.unary(segmenter.extract_features(image)))
    with patch.object(FieldModel, "fit", time_fit):
        RandomField(len(segmenter.classes)).fit(images, list(map(compute_logits, images)), masks)
    return costs[0], costs[1]


def time_field(checkpoint: Path, image_directory: Path) -> ResourceUsage:
    """Time `RandomField` on one core, with every potential enabled, over the unaries of `checkpoint`."""
    import torch
    from pretrained import to_tensor

    from jcas_torch import Segmenter
    from jcas_torch.runtime.precision import use_full_precision

    torch.set_num_threads(1)
    model = Segmenter.load(checkpoint)
    model.field.model.full.data.clamp_(min=0.05)  # Validation may have set some weights to zero.

    @use_full_precision()
    def compute_field_inputs(image: Any) -> tuple[Any, Any]:
        features = model.extract_features(to_tensor(image))
        return features.pixels, model.unary(features).contiguous()

    field_inputs = list(map(compute_field_inputs, _read_images(image_directory)))
    return _time_calls(lambda pair: model.field([pair[0]], [pair[1]]), field_inputs, field_inputs[0])
