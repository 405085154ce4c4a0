"""A training run and its output directory: stages are timed, checkpointed, and resumed after an interruption.

Only rank 0 accesses the output directory.
"""

import hashlib
import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any

import torch

import jcas_torch
from jcas_torch.cli.config import TrainOptions
from jcas_torch.cli.infer.output_directory import to_json
from jcas_torch.data.dataset import DatasetSplits
from jcas_torch.data.labelled_image import LabelledImage
from jcas_torch.errors import InputError
from jcas_torch.features.examples import ExampleSet
from jcas_torch.model_selection.cross_validation import OutOfFoldModels
from jcas_torch.presets import ModelSettings
from jcas_torch.reporting import leakage
from jcas_torch.reporting.evaluation import Evaluation
from jcas_torch.runtime.distributed import DistributedContext
from jcas_torch.segmenter import Segmenter
from jcas_torch.serialization import checkpoint
from jcas_torch.training.out_of_fold import deserialize_fold_models, serialize_fold_models
from jcas_torch.unary.base import Unary
from jcas_torch.utils.filesystem import (
    PARTIAL_SUFFIX,
    compute_digest,
    remove_partial_files,
    write_file_atomically,
)

MODEL_REPORT_FILES = ("metrics.json", "report.html", "table.json", "curves.png", "styles.png")
"""Files that describe a model. They are deleted when that model is replaced."""


@dataclass
class TrainingRun:
    options: TrainOptions
    settings: ModelSettings
    splits: DatasetSplits
    device: torch.device
    ranks: DistributedContext
    start_time: float
    """The `time.perf_counter` value at the start of the command."""
    stage_seconds: dict[str, float] = field(default_factory=dict)

    @property
    def model_file(self) -> Path:
        return self.options.output / "model.safetensors"

    @property
    def unary_file(self) -> Path:
        """The checkpoint of the unary stage. It is deleted when the run finishes."""
        return self.options.output / ".unary.safetensors"

    @cached_property
    def evaluation_splits(self) -> DatasetSplits:
        """The splits without the validation and test images that duplicate training data."""
        return leakage.remove_duplicates(self.splits, self.ranks)

    @contextmanager
    def time_stage(self, stage: str) -> Iterator[None]:
        """Add the duration of the enclosed block to `stage_seconds[stage]`, and print that total."""
        start = time.perf_counter()
        yield
        self.stage_seconds[stage] = self.stage_seconds.get(stage, 0) + time.perf_counter() - start
        print(f"{stage}: {self.stage_seconds[stage]:.1f} s")

    def train_model(self) -> tuple[Segmenter, OutOfFoldModels[Unary] | None]:
        """Fit and save the model, skipping any stage that an identical command has already completed.

        Return the model and the out-of-fold models. The latter are None if the model was already complete and
        there is a validation or test split to score.
        """
        run_digest = self._compute_run_digest()
        if len(set(self.ranks.gather_values(run_digest))) > 1:
            raise InputError("the job's processes differ in their data, settings or code")
        has_unary_checkpoint, has_final_model = self.ranks.run_on_rank_zero(
            partial(self._inspect_output, run_digest)
        )
        model, out_of_fold = Segmenter(self.settings).to(self.device), None
        # Compare the splits first, since `prepare_training_examples` releases the decoded images.
        has_evaluation_split = self.evaluation_splits.val or self.evaluation_splits.test
        with self.time_stage("unary"):
            if not (has_final_model and has_evaluation_split):
                examples = model.prepare_training_examples(self.splits.train, self.splits.val, self.ranks)
                print(_describe_tone(model))
                out_of_fold = (
                    self._load_unary(model, examples)
                    if has_unary_checkpoint
                    else self._fit_unary(model, examples, run_digest)
                )
        if has_final_model or out_of_fold is None:
            print(f"{self.model_file} is already trained, and is kept.")
            return self.load_saved_model(), out_of_fold
        with self.time_stage("field"):
            model.fit_field(out_of_fold, self.options.seed)
        model.origin = run_digest
        self.ranks.run_on_rank_zero(partial(self._save_model, model))
        return model, out_of_fold

    def evaluate_overrides(self, overrides: dict[str, Any], stages: Sequence[str]) -> Evaluation:
        """Train an unsaved model with `overrides` of the settings, and evaluate its `stages`."""
        model = Segmenter(self.settings.copy_with_overrides(overrides)).to(self.device)
        examples = model.prepare_training_examples(self.splits.train, self.splits.val, self.ranks)
        out_of_fold = model.fit_unary(examples, self.options.seed)
        if list(stages) != ["unary"]:
            model.fit_field(out_of_fold, self.options.seed)
        if split := self.evaluation_splits.test or self.evaluation_splits.val:
            return Evaluation.from_dataset(model, split, stages, self.ranks)
        return Evaluation.from_held_out(model, out_of_fold, stages)[0]

    def load_saved_model(self) -> Segmenter:
        return self.ranks.run_on_rank_zero(partial(Segmenter.load, self.model_file)).to(self.device)

    def write_file(self, name: str, render_content: Callable[[], bytes]) -> None:
        """Atomically write `render_content()` to the file `name`. Only rank 0 calls `render_content`."""
        self.ranks.run_on_rank_zero(
            lambda: write_file_atomically(self.options.output / name, render_content())
        )

    def write_json(self, name: str, content: Any) -> None:
        self.write_file(name, partial(to_json, content))

    def remove_temporary_files(self) -> None:
        self.unary_file.unlink(missing_ok=True)
        remove_partial_files(self.options.output)

    def _inspect_output(self, run_digest: str) -> tuple[bool, bool]:
        """Return whether the output directory has this run's unary checkpoint, and its final model."""
        has_unary_checkpoint = _read_run_digest(self.unary_file) == run_digest
        # overwrite=true retrains, unless this command is resuming that same interrupted run.
        has_final_model = self._has_final_model(run_digest) and (
            has_unary_checkpoint or not self.options.overwrite
        )
        # Detect an unwritable output directory before training starts.
        write_file_atomically(self.options.output / PARTIAL_SUFFIX, b"")
        (self.options.output / PARTIAL_SUFFIX).unlink()
        return has_unary_checkpoint, has_final_model

    def _has_final_model(self, run_digest: str) -> bool:
        """Return whether the saved model has `run_digest`. A mismatch raises unless `overwrite`."""
        has_final_model = _read_run_digest(self.model_file) == run_digest
        if os.path.lexists(self.model_file) and not (has_final_model or self.options.overwrite):
            raise InputError(
                f"{self.model_file}: was trained with other data, settings or code; "
                "choose another output, or replace it with overwrite=true"
            )
        return has_final_model

    def _save_model(self, model: Segmenter) -> None:
        # Check again: a concurrent run may have saved a model in this directory during training.
        is_replacing = not self._has_final_model(model.origin) and self.model_file.exists()
        model.save(self.model_file)
        for name in MODEL_REPORT_FILES if is_replacing else ():
            (self.options.output / name).unlink(missing_ok=True)

    def _fit_unary(self, model: Segmenter, examples: ExampleSet, run_digest: str) -> OutOfFoldModels[Unary]:
        out_of_fold = model.fit_unary(examples, self.options.seed)
        header, tensors = serialize_fold_models(out_of_fold, examples)
        tensors |= model.state_dict()
        self.ranks.run_on_rank_zero(
            partial(checkpoint.write_checkpoint, self.unary_file, header | {"origin": run_digest}, tensors)
        )
        return out_of_fold

    def _load_unary(self, model: Segmenter, examples: ExampleSet) -> OutOfFoldModels[Unary]:
        print(f"Resuming from the unaries in {self.options.output}.")
        header, tensors = self.ranks.run_on_rank_zero(partial(checkpoint.read_checkpoint, self.unary_file))
        model.load_state_dict({name: tensors.pop(name) for name in model.state_dict()})
        return deserialize_fold_models(header, tensors, examples, self.settings.unary.build_unary)

    def _compute_run_digest(self) -> str:
        """Return a digest of the model's inputs: the settings, source code and file contents."""
        labelled_images = [*self.splits.train.samples, *(self.splits.val.samples if self.splits.val else ())]
        dataset_options = {
            key: value for key, value in self.options.dataset.items() if key not in ("root", "corrections")
        }
        # Cache the digests: all images share one COCO file, and all slices of a stack share its file.
        digest_function = cache(compute_digest)
        file_digests = [
            (
                labelled_image.stem,
                labelled_image.style,
                _compute_image_digest(labelled_image, digest_function),
                *map(digest_function, labelled_image.label_paths),
            )
            for labelled_image in labelled_images
        ]
        run_parameters = (
            self.settings,
            self.options.seed,
            self.device.type,
            self.ranks.world_size,
            _compute_source_digests(),
            dataset_options,
            self.splits.legend,
        )
        return hashlib.sha256(
            repr((run_parameters, len(self.splits.train), file_digests)).encode()
        ).hexdigest()


def _compute_image_digest(labelled_image: LabelledImage, digest_function: Callable[[Path], str]) -> str:
    """Return the image's digest. For a large image, only the training crop is read and hashed."""
    if labelled_image.is_slice or not labelled_image.window:
        return digest_function(labelled_image.image_path)
    return hashlib.sha256(labelled_image.read_image().numpy().data).hexdigest()


@cache
def _compute_source_digests() -> list[str]:
    return [compute_digest(path) for path in sorted(Path(jcas_torch.__file__).parent.rglob("*.py"))]


def _read_run_digest(path: Path) -> str | None:
    with suppress(InputError):
        return checkpoint.read_checkpoint(path)[0].get("origin")
    return None


def _describe_tone(model: Segmenter) -> str:
    if model.tone.is_enabled:
        return "Each image's tone is corrected. To keep absolute values, set model.relative=false."
    return "Images keep their absolute values. To correct their tone, set model.relative=true."
