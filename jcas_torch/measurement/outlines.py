"""Block-wise tracing of objects as polygons along the pixel edges. Requires the `geo` extra."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from itertools import groupby

import numpy as np
import shapely
from affine import Affine
from rasterio import features
from shapely.geometry import shape

from jcas_torch.geometry import Window
from jcas_torch.io.lazy_array import LazyArray, get_block_size
from jcas_torch.io.limits import get_limits

type ObjectGeometry = shapely.Polygon | shapely.MultiPolygon


def trace_outlines(object_ids: LazyArray) -> Iterator[tuple[int, ObjectGeometry]]:
    """Yield the id and geometry of each object in H×W `object_ids`, as (x, y) from the top left corner.

    Only the objects that reach the current row of blocks are held in memory. One that exceeds the limit
    `max_outline_vertices` is yielded in several parts, which are cut at the edges of the blocks.
    """
    fragments: dict[int, list[shapely.Polygon]] = defaultdict(list)
    vertex_counts, max_vertex_count = Counter[int](), get_limits().max_outline_vertices

    def merge_fragments(completed_ids: Iterable[int]) -> Iterator[tuple[int, ObjectGeometry]]:
        for object_id in sorted(completed_ids):
            del vertex_counts[object_id]
            polygons = fragments.pop(object_id)
            yield object_id, shapely.union_all(polygons) if len(polygons) > 1 else polygons[0]

    blocks = Window.from_size(object_ids.shape).split_blocks(get_block_size(object_ids.shape))
    for _, row_blocks in groupby(blocks, key=lambda block: block.corner[0]):
        bottom_ids: set[int] = set()
        for block in row_blocks:
            ids, block_ids = np.ascontiguousarray(object_ids[block], np.int32), set()
            # With connectivity 4, pixels that share only a corner form separate polygons, which are valid.
            for geometry, value in features.shapes(ids, ids > 0, 4, Affine.translation(*block.corner[::-1])):
                block_ids.add(object_id := int(value))
                fragments[object_id].append(shape(geometry))
                vertex_counts[object_id] += sum(map(len, geometry["coordinates"]))
            edge_ids = set(np.concatenate([ids[0], ids[-1], ids[:, 0], ids[:, -1]]).tolist())
            bottom_ids.update(ids[-1].tolist())
            yield from merge_fragments(
                object_id
                for object_id in block_ids
                if object_id not in edge_ids or vertex_counts[object_id] > max_vertex_count
            )
        yield from merge_fragments(fragments.keys() - bottom_ids)
    yield from merge_fragments(fragments)
