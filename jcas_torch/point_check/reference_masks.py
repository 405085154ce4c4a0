"""Answers from reference masks."""

from collections import defaultdict
from pathlib import Path, PurePosixPath

import torch

from jcas_torch.constants import UNLABELLED
from jcas_torch.data.ground_truth import GroundTruth
from jcas_torch.data.masks.options import MaskOptions
from jcas_torch.data.results.reader import StoredResult
from jcas_torch.point_check.estimator import OUTSIDE
from jcas_torch.point_check.session import CheckPoint, CheckSession
from jcas_torch.utils.progress import track_progress


def read_reference_answers(
    session: CheckSession, mask_directory: Path, options: MaskOptions
) -> tuple[dict[CheckPoint, int], list[str]]:
    """Return the answers of the points that a full mask covers, and notes on how the masks were read.

    An unlabelled pixel of a full mask is `OUTSIDE`. Scribbles answer nothing, since they avoid boundaries.
    """
    points_by_result: dict[StoredResult, list[CheckPoint]] = defaultdict(list)
    for point in session.points:
        points_by_result[point.result].append(point)
    # The images without points are included, since they affect how masks are paired and decoded.
    results_by_input: dict[Path, list[StoredResult]] = defaultdict(list)
    for result in session.results:
        depth = len(PurePosixPath(result.image_name).parents)
        results_by_input[result.image_path.parents[depth - 1]].append(result)
    answers, notes = {}, []
    for input_directory, results in results_by_input.items():
        if not (sampled_results := [result for result in results if result in points_by_result]):
            continue
        first_result, image_paths = results[0], [result.image_path for result in results]
        ground_truth = GroundTruth(
            mask_directory,
            image_paths,
            input_directory,
            first_result.legend,
            first_result.manifest.root,
            options,
        )
        total_confusion = torch.zeros(ground_truth.class_count, ground_truth.class_count, dtype=torch.long)
        for result in track_progress(sampled_results, "Reading reference masks"):
            result.check_image()
            for region in ground_truth.iter_regions(result.image_path, result.open_labels()):
                total_confusion += region.confusion
                for point in points_by_result[result] if region.is_dense else ():
                    coordinates = point.position.slice_index, point.position.row, point.position.column
                    spans = list(
                        zip(coordinates[-len(region.window.spans) :], region.window.spans, strict=True)
                    )
                    if all(span.start <= coordinate < span.stop for coordinate, span in spans):
                        label = region.labels[
                            tuple(coordinate - span.start for coordinate, span in spans[-2:])
                        ]
                        answers[point] = OUTSIDE if label == UNLABELLED else int(label)
        ground_truth.check_class_order(total_confusion)
        notes += ground_truth.notes
    return answers, notes
