"""Out-of-core segmentation of a large image, in blocks that are distributed over the ranks."""

import math
import zlib
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from jcas_torch.constants import UNLABELLED
from jcas_torch.data.results.summary import ImageSummary
from jcas_torch.errors import InputError
from jcas_torch.geometry import FULL_IMAGE_BOX, Tile, Window
from jcas_torch.inference.errors import translate_memory_errors
from jcas_torch.inference.source import FileSource, Segmentation
from jcas_torch.io.image import decode_raster, read_sample_raster
from jcas_torch.io.lazy_array import allocate_zeros
from jcas_torch.io.limits import get_limits
from jcas_torch.io.raster import ImageHeader
from jcas_torch.runtime.distributed import SINGLE_PROCESS, DistributedContext
from jcas_torch.runtime.heap import trim_heap
from jcas_torch.runtime.transfers import HostValueCache, cache_host_values
from jcas_torch.utils.progress import track_progress


class BlockResult(NamedTuple):
    """The `Segmentation` of a block's core."""

    compressed_labels: bytes
    """Compressed with zlib, because dozens of blocks are buffered for each exchange between the ranks."""
    summary: ImageSummary


@dataclass
class OutOfCoreSource(FileSource):
    """A 2D image that is too large to decode whole, with one request for each block.

    A block is the unit of reading and of distribution. The predictor splits it into the model's tiles, which
    share the block's image-level features.
    """

    header: ImageHeader

    def __post_init__(self) -> None:
        if self.options.detail == "probabilities":
            raise InputError(f"{self.path}: its probabilities do not fit in memory; set probabilities=false")
        # A single block may be blank or dark, so infer the units and validate on a sample of the whole image.
        sample, metadata = self.convert_raster(read_sample_raster(self.path))
        self._metadata = metadata._replace(whole_sample=sample)
        self._host_values: HostValueCache = {}
        """The blocks share it, so that the image's tone is estimated once."""
        with cache_host_values(self._host_values):
            scaled_width = self.model.prepare_request(sample, self.style, self._metadata).features.size[1]
        resampling_factor = scaled_width * int(self.model.preprocessor.shrink) / sample.shape[2]
        # Shrink the block so that extra channels and upsampling do not increase its memory use.
        size_fraction = min(1, math.sqrt(3 / self.header.channel_count)) / max(1, resampling_factor)
        limits = get_limits()
        self._blocks = Window.from_size(self.header.size).split_tiles(
            math.ceil(limits.inference_block_size * size_fraction),
            math.ceil(limits.inference_block_margin * max(size_fraction, 1 / 3)),
        )

    def check_compatibility(self) -> None:
        """The constructor has already validated a sample of the image."""

    def segment_image(self, ranks: DistributedContext = SINGLE_PROCESS) -> Segmentation:
        labels, summaries = allocate_zeros(self.header.size, np.uint8), []
        results = ranks.map_items(partial(map, self._try_segment_block), self._blocks)
        progress = track_progress(results, f"Segmenting {self.path.name}", len(self._blocks))
        for (core, _), result in zip(self._blocks, progress, strict=True):
            if isinstance(result, InputError):
                raise result
            labels[core] = np.ndarray(core.size, np.uint8, zlib.decompress(result.compressed_labels))
            summaries.append(result.summary)
        return Segmentation(labels, ImageSummary.merge_summaries(summaries))

    def _try_segment_block(self, block: Tile) -> BlockResult | InputError:
        """Segment `block`. An error is returned, not raised, so that all ranks stop at this block."""
        try:
            with translate_memory_errors(), cache_host_values(self._host_values):
                labels, summary, _ = self._segment_block(block)
                return BlockResult(zlib.compress(np.asarray(labels).data, 1), summary)
        except InputError as error:
            return InputError(str(error))
        finally:
            trim_heap()

    def _segment_block(self, block: Tile) -> Segmentation:
        raster = decode_raster(self.path, block.window)
        if raster.missing_mask is not None and raster.missing_mask[block.core_in_window].all():
            return Segmentation(np.full(block.core.size, UNLABELLED, np.uint8), ImageSummary("", {}, {}))
        image, _ = self.convert_raster(raster)
        crop_box = FULL_IMAGE_BOX.locate_window(block.window, self.header.size)
        request = self.model.prepare_request(image, self.style, self._metadata, crop_box)
        del raster, image
        (prediction,) = self.model.stream_predictions([request], detail=self.options.detail)
        return self.build_segmentation(prediction, block.core_in_window)
