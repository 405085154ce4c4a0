"""The steps of `Segmenter.fit`, which the commands call individually."""

from collections.abc import Iterable, Sequence
from typing import Protocol

import torch
from torch import Tensor

from jcas_torch.constants import UNLABELLED
from jcas_torch.data.reference_metadata import ReferenceMetadata
from jcas_torch.errors import InputError
from jcas_torch.features.examples import ExampleSet, TrainingExample, make_generator_factory
from jcas_torch.features.grid import MaskStatistics
from jcas_torch.field.graph.class_widths import is_dense_mask
from jcas_torch.field.learning.training_graphs import TrainingImage
from jcas_torch.field.random_field import RandomField
from jcas_torch.inference.novelty import NoveltyDetector
from jcas_torch.inference.preprocessor import Preprocessor
from jcas_torch.inference.resampling import resize_labels
from jcas_torch.io.legend import Legend
from jcas_torch.io.units import IntensityUnits
from jcas_torch.model_selection import calibration
from jcas_torch.model_selection.cross_validation import OutOfFoldModels
from jcas_torch.model_selection.grouping import assign_groups
from jcas_torch.preprocessing.nodata import find_nodata_mask
from jcas_torch.preprocessing.scaled_image import ScaledImage
from jcas_torch.preprocessing.validation import ImageMaskPairs
from jcas_torch.presets import ModelSettings
from jcas_torch.runtime.distributed import SINGLE_PROCESS, DistributedContext
from jcas_torch.runtime.memory import TrainingMemoryBudget
from jcas_torch.runtime.precision import use_full_precision
from jcas_torch.training.examples import (
    DatasetItem,
    build_legend,
    build_tile_examples,
    cache_decoded_files,
    collect_distinct_styles,
    list_items,
)
from jcas_torch.training.intensities import IntensityStatistics
from jcas_torch.training.out_of_fold import build_held_out_requests
from jcas_torch.training.resolution import choose_shrink_factor
from jcas_torch.unary.base import Unary
from jcas_torch.utils.progress import track_progress
from jcas_torch.utils.sequences import LazySequence


class TrainableModel(Protocol):
    """The components of a `Segmenter`, which the steps fit in place."""

    settings: ModelSettings
    standard: ReferenceMetadata
    legend: Legend
    unary: Unary
    novelty: NoveltyDetector
    field: RandomField
    confidence: calibration.ProbabilityCalibrator

    @property
    def preprocessor(self) -> Preprocessor: ...

    @property
    def device(self) -> torch.device: ...

    def initialize_classes(self, legend: Legend, styles: Iterable[str]) -> None: ...


@use_full_precision()
def prepare_training_examples(
    model: TrainableModel,
    data: ImageMaskPairs,
    validation: ImageMaskPairs | None = None,
    ranks: DistributedContext = SINGLE_PROCESS,
) -> ExampleSet:
    """Validate `data`, determine its classes, styles and scales, and tile it. This is step 1 of `fit`."""
    if not (training_items := list_items(data)):
        raise InputError("data: there are no images")
    items = training_items + list_items(validation, is_validation=True)
    with cache_decoded_files(items, TrainingMemoryBudget.from_gib(model.settings.memory).image_bytes):
        mask_statistics = _fit_intensity_scale(model, training_items)
        legend = build_legend(data, mask_statistics.class_areas[:UNLABELLED] > 0)
        model.initialize_classes(legend, collect_distinct_styles(training_items))
        preprocessor = model.preprocessor

        def load_full_size_pair(item: DatasetItem) -> tuple[ScaledImage, Tensor]:
            image, mask = item.read_pair()
            scaled_image = preprocessor.scale_image(image, item.metadata)
            return scaled_image, resize_labels(mask, scaled_image.original.shape[1:])

        shrink = model.settings.shrink or choose_shrink_factor(
            LazySequence(load_full_size_pair, training_items),
            mask_statistics,
            preprocessor.tiling,
        )
        preprocessor.shrink.fill_(ranks.gather_values(shrink)[0])
        examples = build_examples(model, data, validation, ranks)
    return assign_groups(examples, [item.metadata for item in items])


def _fit_intensity_scale(model: TrainableModel, items: Sequence[DatasetItem]) -> MaskStatistics:
    """Fit `model.standard` and the intensity mapping on `items`, and return the statistics of their masks."""
    model.standard = ReferenceMetadata.from_metadata(
        [item.metadata for item in items],
        model.settings.resample,
        match_channels=model.settings.match_channels,
    )
    preprocessor, inferred_units, mask_statistics = model.preprocessor, [], MaskStatistics()
    source_ids = [item.metadata.parent_id or item.index for item in items]
    statistics = IntensityStatistics(preprocessor, source_ids)
    for item, source_id in zip(track_progress(items, "Reading images"), source_ids, strict=True):
        image, mask = item.read_pair()
        if (nodata_mask := find_nodata_mask(image)) is not None and nodata_mask.all():
            continue
        if not model.standard.units:
            inferred_units.append(IntensityUnits.infer_from_tensor(image))
        standardised_image = preprocessor.standardise_image(image, item.metadata)
        mask = resize_labels(mask, standardised_image.shape[1:])
        mask_statistics.add_mask(mask)
        statistics.add_tone(source_id, image, standardised_image, item.metadata)
        statistics.add_range(source_id, standardised_image)
        statistics.add_labels(source_id, standardised_image, mask)
    statistics.fit_mapping(model.settings.relative)
    model.standard = model.standard.apply_inferred_units(inferred_units)
    return mask_statistics


def build_examples(
    model: TrainableModel,
    data: ImageMaskPairs,
    validation: ImageMaskPairs | None = None,
    ranks: DistributedContext = SINGLE_PROCESS,
) -> ExampleSet:
    """Convert `data` and `validation` to examples, each with the features and labels of one tile."""
    items = list_items(data) + list_items(validation, is_validation=True)
    num_classes, budget = len(model.legend.names), TrainingMemoryBudget.from_gib(model.settings.memory)
    examples = build_tile_examples(items, model.preprocessor, num_classes, budget)
    mask_statistics = MaskStatistics(example.mask for example in examples if not example.is_validation)
    return ExampleSet(examples, num_classes, mask_statistics, model.device, ranks, budget.unary_bytes)


@use_full_precision()
def fit_unary(model: TrainableModel, examples: ExampleSet, seed: int) -> OutOfFoldModels[Unary]:
    """Fit the feature extractors, the unary and the novelty detector. This is step 2 of `fit`."""
    generator = torch.Generator().manual_seed(seed)
    for extractor in model.preprocessor.extractors.values():
        extractor.fit(examples.training, generator)
        examples.ranks.broadcast_state(extractor)
        examples.cache_feature(extractor, extractor.title)
    out_of_fold = model.unary.fit_with_cross_validation(examples, generator)
    examples.ranks.broadcast_state(model.unary)
    model.novelty.fit(examples, generator)
    examples.ranks.broadcast_state(model.novelty)
    return out_of_fold


@use_full_precision()
def fit_field(model: TrainableModel, out_of_fold: OutOfFoldModels[Unary], seed: int) -> None:
    """Fit the random field and calibrate the probabilities. This is the last step of `fit`."""
    examples, requests = out_of_fold.examples, build_held_out_requests(out_of_fold)
    generator = torch.Generator().manual_seed(seed)
    make_generator = make_generator_factory(generator)
    calibration_examples = examples.sample_examples(calibration.MAX_CALIBRATION_IMAGES, generator)

    def make_training_image(example: TrainingExample) -> TrainingImage:
        return TrainingImage(
            example.features,
            requests[example].get_logits,
            example.mask.byte().cpu(),
            example.group_id,
            cache_graph=example in calibration_examples.items,
        )

    model.field.fit_features(
        LazySequence(make_training_image, examples),
        seed,
        examples.ranks,
        from_folds=True,
        top_down=any(is_dense_mask(example.mask) for example in examples),
    )
    inference = model.field.make_inference(["full"])

    def sample_calibration_pixels(example: TrainingExample) -> tuple[Tensor, ...]:
        image = make_training_image(example)
        logits = image.features.get_feature(image.unary)
        graph, sites = image.get_graph(inference.builder, inference.inputs, examples.num_classes)
        labels = inference.label_graph(graph, sites, logits.device)["full"]
        return calibration.sample_pixels(logits, labels, example.mask, make_generator())

    model.confidence.fit(calibration_examples.map_examples(sample_calibration_pixels, "Calibrating"))
    examples.ranks.broadcast_state(model.confidence)
