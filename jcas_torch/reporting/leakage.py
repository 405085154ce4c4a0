"""Detection of data leakage: validation and test images that duplicate training images."""

from collections.abc import Iterator

from jcas_torch.data.dataset import DatasetSplits, SegmentationDataset
from jcas_torch.data.labelled_image import LabelledImage
from jcas_torch.model_selection.near_duplicates import MIN_COPY_SIMILARITY, ImageFingerprint, find_links
from jcas_torch.preprocessing.nodata import fill_nodata
from jcas_torch.runtime.distributed import DistributedContext
from jcas_torch.runtime.scheduler import WorkEstimate, map_images
from jcas_torch.utils.filesystem import format_list


def remove_duplicates(splits: DatasetSplits, ranks: DistributedContext) -> DatasetSplits:
    """Return `splits` without the duplicates of images in an earlier split, with notes that list them.

    A validation image is removed if it is a near-duplicate; a test image, only if it is the same image.
    """
    stems = [stem for _, split in splits.items() for stem in split.stems]
    samples, notes = {name: split.samples for name, split in splits.items()}, []
    for name, originals in ranks.run_on_rank_zero(lambda: dict(_find_duplicates(splits))).items():
        if pairs := [
            f"{samples[name][index].stem} ({stems[originals[index]]})" for index in sorted(originals)
        ]:
            notes.append(
                f"These {name} images duplicate the ones in brackets, which the model is trained on, "
                f"and are not scored: {format_list(pairs, max_items=20)}."
            )
            samples[name] = [sample for index, sample in enumerate(samples[name]) if index not in originals]
    return DatasetSplits.from_samples(samples, splits.legend, notes)


def _find_duplicates(splits: DatasetSplits) -> Iterator[tuple[str, dict[int, int]]]:
    """For each split after the first, yield its name and a map from duplicate index to original index.

    An original is the most similar image, and its index counts through all earlier splits.
    """
    earlier_fingerprints: list[ImageFingerprint] = []
    fingerprints = _compute_fingerprints(splits.train) if splits.val or splits.test else []
    for name, split in splits.items()[1:]:
        earlier_fingerprints += fingerprints
        fingerprints = _compute_fingerprints(split)
        originals = {
            link.image_index: link.original_index
            for link in sorted(find_links(fingerprints, earlier_fingerprints))
            # Slices from two patients can be as similar as adjacent slices.
            if link.similarity >= MIN_COPY_SIMILARITY
            or (name == "val" and not split.samples[link.image_index].is_slice)
        }
        yield name, originals


def _compute_fingerprints(split: SegmentationDataset) -> list[ImageFingerprint]:
    def fingerprint_batch(batch: list[LabelledImage]) -> list[ImageFingerprint]:
        return [ImageFingerprint.from_image(fill_nodata(sample.read_image())) for sample in batch]

    return list(
        map_images(
            fingerprint_batch,
            split.samples,
            lambda sample: WorkEstimate(sample.image_stats.size),
            "Comparing splits",
        )
    )
