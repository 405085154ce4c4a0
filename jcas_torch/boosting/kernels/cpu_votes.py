"""The Numba `add_votes` kernel. It holds one integral image at a time, and threshold tests as bit masks."""

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from jcas_torch.boosting.kernels.backend import WordChannels, WordMaps
from jcas_torch.runtime.jit import compile_kernel, inline_function
from jcas_torch.runtime.simd import (
    broadcast_last_lane,
    broadcast_scalar,
    compute_prefix_sum,
    load_vector,
    pack_mask,
    select_lanes,
    store_vector,
    unpack_mask,
)
from jcas_torch.runtime.threads import launch_kernel, map_in_threads

CELLS_PER_STEP = 64
"""The number of cells of a row per vector step. Rows are padded to a multiple of this."""

CELLS_PER_HALF_STEP = CELLS_PER_STEP // 2

CHANNELS_PER_PASS = 16
"""The number of channels of one kind per pass over the words. Each uses one bit of a cell's bit mask."""

LEARNERS_PER_TASK = 1280
"""The number of learners per task on a single image. Multiple images are parallelised by image instead."""

LEARNERS_PER_BATCH = 128
"""The number of learners whose threshold test bits are held at a time."""


def add_votes(
    scores: Tensor,
    maps: WordMaps,
    channels: WordChannels,
    features: Tensor,
    thresholds: Tensor,
    votes: Tensor,
    gates: Tensor,
) -> None:
    min_counts = (thresholds.clamp(min=-1).floor() + 1).int()
    word_inputs = maps.words, maps.layout, channels.kind, channels.members

    def add_chunk_votes(output_scores: Tensor, learner_slice: slice = slice(None)) -> Tensor:
        learners = (
            features[learner_slice],
            min_counts[learner_slice],
            votes[learner_slice],
            gates[:, learner_slice],
        )
        launch_kernel(_add_votes_kernel, len(maps.layout), output_scores, *word_inputs, *learners)
        return output_scores

    if len(maps.layout) > 1 or len(features) <= LEARNERS_PER_TASK:
        add_chunk_votes(scores)
        return
    chunks = [slice(start, start + LEARNERS_PER_TASK) for start in range(0, len(features), LEARNERS_PER_TASK)]
    scores += sum(
        map_in_threads(lambda chunk: add_chunk_votes(scores.new_zeros(scores.shape), chunk), chunks)
    )


@compile_kernel
def _add_votes_kernel(
    start: int,
    stop: int,
    scores: NDArray,
    words: NDArray,
    layout: NDArray,
    kinds: NDArray,
    members: NDArray,
    features: NDArray,
    min_counts: NDArray,
    votes: NDArray,
    gates: NDArray,
) -> None:
    for image_index in range(start, stop):
        cell_offset, height, width = layout[image_index]
        image_gates = gates[image_index]
        learners, learner_count, max_offset = np.empty(len(image_gates), np.int64), 0, 0
        for learner, gate in enumerate(image_gates):
            if gate != 0:
                learners[learner_count], learner_count = learner, learner_count + 1
                max_offset = max(max_offset, -features[learner, 2], features[learner, 4])
        # The margins replicate the edge of the integral image, so the inner loop needs no clamping.
        margin, step_count = min(width, max_offset), -(-width // CELLS_PER_STEP)
        integral = np.zeros(
            (height + 1, 2 * margin + 1 + step_count * CELLS_PER_STEP + CELLS_PER_HALF_STEP), np.uint16
        )
        membership_bits = np.zeros((height, step_count * CELLS_PER_STEP), np.uint16)
        test_bits = np.empty((LEARNERS_PER_BATCH, height, step_count), np.uint64)
        channel, bit, channel_count = -1, 0, 0
        for batch_start in range(0, learner_count, LEARNERS_PER_BATCH):
            batch = learners[batch_start : min(learner_count, batch_start + LEARNERS_PER_BATCH)]
            for index, learner in enumerate(batch):
                if features[learner, 0] != channel:
                    channel, bit = features[learner, 0], bit + 1
                    if bit >= channel_count:
                        table, channel_count = _build_membership_table(
                            features, learners[batch_start + index : learner_count], kinds, members
                        )
                        _fill_membership_bits(
                            membership_bits, words[kinds[channel], cell_offset:], table, width
                        )
                        bit = 0
                    _compute_integral(integral, membership_bits, bit, margin)
                _test_threshold(
                    test_bits[index], integral, features[learner, 1:], min_counts[learner], margin
                )
            for label in range(len(scores)):
                _accumulate_votes(
                    scores[label, cell_offset:], width, test_bits, batch, votes[:, label], image_gates
                )


@inline_function
def _build_membership_table(
    features: NDArray, learners: NDArray, kinds: NDArray, members: NDArray
) -> tuple[NDArray, int]:
    """Return each word's membership bit mask for the next channels of one kind, and the channel count."""
    table, channel, channel_count = np.zeros(members.shape[1], np.uint16), -1, 0
    for learner in learners:
        if features[learner, 0] != channel:
            channel = features[learner, 0]
            if channel_count == CHANNELS_PER_PASS or kinds[channel] != kinds[features[learners[0], 0]]:
                break
            for word, is_member in enumerate(members[channel]):
                table[word] |= is_member << channel_count
            channel_count += 1
    return table, channel_count


@inline_function
def _fill_membership_bits(membership_bits: NDArray, words: NDArray, table: NDArray, width: int) -> None:
    for y in range(len(membership_bits)):
        row_bits, row_words = membership_bits[y], words[y * width :]
        for x in range(width):
            row_bits[x] = table[row_words[x]]


@inline_function
def _compute_integral(integral: NDArray, membership_bits: NDArray, bit: int, margin: int) -> None:
    (height, width), row_stride = membership_bits.shape, integral.shape[1]
    for y in range(height):
        row_sum = broadcast_scalar(np.uint16(0), CELLS_PER_HALF_STEP)
        above_offset = y * row_stride + margin + 1
        for x in range(0, width + margin, CELLS_PER_HALF_STEP):
            row_sum = broadcast_last_lane(row_sum)
            if x < width:
                row_sum += compute_prefix_sum(
                    load_vector(membership_bits, y * width + x, CELLS_PER_HALF_STEP) >> bit & 1
                )
            store_vector(
                integral,
                above_offset + row_stride + x,
                row_sum + load_vector(integral, above_offset + x, CELLS_PER_HALF_STEP),
            )


@inline_function
def _test_threshold(test_bits: NDArray, integral: NDArray, box: NDArray, min_count: int, margin: int) -> None:
    (height, step_count), row_stride = test_bits.shape, integral.shape[1]
    left, right = margin + min(max(box[1], -margin), margin), margin + min(max(box[3], -margin), margin)
    for y in range(height):
        top = min(max(y + box[0], 0), height) * row_stride
        bottom = min(max(y + box[2], 0), height) * row_stride
        for step in range(step_count):
            x0, x1 = left + step * CELLS_PER_STEP, right + step * CELLS_PER_STEP
            count = load_vector(integral, bottom + x1, CELLS_PER_STEP) - load_vector(
                integral, bottom + x0, CELLS_PER_STEP
            )
            count = (
                count
                - load_vector(integral, top + x1, CELLS_PER_STEP)
                + load_vector(integral, top + x0, CELLS_PER_STEP)
            )
            test_bits[y, step] = ~pack_mask(min_count > count)


@inline_function
def _accumulate_votes(
    scores: NDArray, width: int, test_bits: NDArray, learners: NDArray, votes: NDArray, gates: NDArray
) -> None:
    """Add one class's `votes` to `scores`, summing each vector step in registers."""
    _, height, step_count = test_bits.shape
    bit_offsets = np.empty(len(learners), np.uint64)
    weights = np.empty(len(learners), np.float32)
    learner_count = 0
    for index, learner in enumerate(learners):
        if votes[learner] != 0:
            bit_offsets[learner_count] = index * height * step_count
            weights[learner_count] = votes[learner] * gates[learner]
            learner_count += 1
    sums, bits = np.empty(step_count * CELLS_PER_STEP, np.float32), test_bits.ravel()
    for y in range(height if learner_count else 0):
        for step in range(step_count):
            total = broadcast_scalar(np.float32(0), CELLS_PER_STEP)
            for i in range(learner_count):
                above_threshold = unpack_mask(bits[bit_offsets[i] + np.uint64(y * step_count + step)])
                total = select_lanes(above_threshold, total + weights[i], total)
            store_vector(sums, step * CELLS_PER_STEP, total)
        row_scores = scores[y * width :]
        for x in range(width):
            row_scores[x] += sums[x]
