"""Segmentation of image files: the source for each kind of file, and one stream over many 2D images."""

from collections import deque
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from jcas_torch.errors import InputError
from jcas_torch.inference.errors import skip_on_error, translate_memory_errors
from jcas_torch.inference.out_of_core import OutOfCoreSource
from jcas_torch.inference.predictor import PredictionRequest
from jcas_torch.inference.source import FileSource, FittedModel, FlatSource, Segmentation, SegmentationOptions
from jcas_torch.inference.volume import StackSource
from jcas_torch.io.registry import read_header
from jcas_torch.utils.filesystem import compute_digest


class FileResult(NamedTuple):
    path: Path
    digest: str
    """The file's digest before it was read, so that a file that was still being written is reprocessed."""
    segmentation: Segmentation


def open_source(
    model: FittedModel, path: Path, style: str | None, options: SegmentationOptions
) -> FileSource:
    """Return the source for the kind of image that the header of `path` describes."""
    header = read_header(path)
    if header.stack:
        return StackSource(model, path, style, options)
    if header.is_large:
        return OutOfCoreSource(model, path, style, options, header)
    return FlatSource(model, path, style, options)


def segment_flat_images(
    model: FittedModel, options: SegmentationOptions, styles_by_path: Mapping[Path, str | None]
) -> Iterator[FileResult]:
    """Yield a result for each 2D image in `styles_by_path`, segmenting several images concurrently.

    An image that is invalid or does not fit in memory is reported on standard error, and skipped.
    """
    in_flight: list[Path] = []

    def read_requests(queue: deque[Path]) -> Iterator[PredictionRequest]:
        while queue:
            with skip_on_error(path := queue.popleft()):
                source = FlatSource(model, path, styles_by_path[path], options)
                digest = compute_digest(path)
                request = source.read_request()
                request = request._replace(context=(source, digest))
                in_flight.append(path)
                yield request
                del request  # Free the image before the next is decoded.

    def segment_queue(queue: deque[Path]) -> Iterator[FileResult]:
        in_flight.clear()
        with translate_memory_errors():
            for prediction in model.stream_predictions(read_requests(queue), detail=options.detail):
                source, digest = prediction.context
                result = FileResult(source.path, digest, source.build_segmentation(prediction))
                in_flight.remove(source.path)
                yield result
                del result  # Free the probabilities before the next image is decoded.

    queue = deque(styles_by_path)
    while queue:
        try:
            yield from segment_queue(queue)
        except InputError:
            if not in_flight:
                raise
        # The cause may be any in-flight image, or their total memory, so retry them one at a time.
        for path in in_flight.copy():
            with skip_on_error(path):
                yield from segment_queue(deque([path]))
