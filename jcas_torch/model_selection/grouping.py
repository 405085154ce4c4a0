"""Grouping of examples that are near-duplicates of one another."""

from collections.abc import Sequence
from dataclasses import replace

from jcas_torch.features.examples import ExampleSet
from jcas_torch.io.image import ImageMetadata


def assign_groups(examples: ExampleSet, metadata: Sequence[ImageMetadata] = ()) -> ExampleSet:
    """Set `group_id` on each labelled example. If there are several stacks, each is a group."""
    stack_origins = [item.slice.volume.stack_id for item in metadata if item.slice]
    if (
        len(stack_origins) == len(metadata) > 0
        and len({stack_origins[item.image_index] for item in examples.training}) > 1
    ):
        group_ids = {stack: group_id for group_id, stack in enumerate(dict.fromkeys(stack_origins))}
        for example in examples:
            example.group_id = group_ids[stack_origins[example.image_index]]
        return examples
    # Imported lazily, since only training needs OpenCV.
    from jcas_torch.model_selection.near_duplicates import ImageFingerprint, group_duplicates

    labelled = examples.labelled
    fingerprints = labelled.map_examples(
        lambda item: ImageFingerprint.from_image(item.features.pixels), "Comparing images"
    )
    groups = examples.ranks.run_on_rank_zero(lambda: group_duplicates(fingerprints))
    for example, group_id in zip(labelled, groups.group_ids, strict=True):
        example.group_id = group_id
    return replace(examples, is_single_scene=groups.is_single_scene)
