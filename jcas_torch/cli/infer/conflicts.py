"""The checks that stop a command, before it writes, if it would overwrite user files or mix results."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from jcas_torch.cli.infer.matching import ImageTask
from jcas_torch.cli.infer.output_directory import OutputDirectory
from jcas_torch.data.results.manifest import MASKS_DIRECTORY, ManifestRecord, normalize_filename
from jcas_torch.errors import InputError
from jcas_torch.io.registry import IMAGE_SUFFIXES
from jcas_torch.utils.filesystem import format_list, get_suffix


@dataclass
class ConflictChecker:
    output_directory: OutputDirectory
    tasks: Mapping[Path, ImageTask]
    overwrite: bool
    """Whether the conflicting results of other inputs are dropped. Otherwise they raise `InputError`."""

    def find_conflicting_records(self, other_records: Sequence[ManifestRecord]) -> list[ManifestRecord]:
        """Return the `other_records`, of other inputs, that cannot coexist with this command's results."""
        manifest = self.output_directory.manifest
        stems = {normalize_filename(task.stem) for task in self.tasks.values()}
        image_names = {task.image_name for task in self.tasks.values()}
        name_collisions = [
            record
            for record in other_records
            if normalize_filename(record.stem) in stems or record.summary.image in image_names
        ]
        self._reject_conflicts(
            list(map(manifest.resolve_source_path, name_collisions)),
            "whose mask file names collide with this input's",
        )
        model_digests = {task.cache_key.model for task in self.tasks.values()}
        # A user-corrected mask is user-owned, so it is no conflict, whichever model predicted it.
        other_model_records = [
            record
            for record in other_records
            if record.recipe.model not in model_digests and manifest.is_generated_file(record.mask_name)
        ]
        self._reject_conflicts(
            list(map(manifest.resolve_source_path, other_model_records)),
            "which another model made and this input does not contain",
        )
        return list({record.stem: record for record in name_collisions + other_model_records}.values())

    def reject_unrecorded_masks(self, outdated_files: Sequence[str]) -> None:
        """Reject outdated masks that have no manifest record, since the model that wrote them is unknown."""
        recorded_masks = [
            *self._list_file_names([MASKS_DIRECTORY]),
            *(record.mask_name for record in self.output_directory.manifest.records.values()),
        ]
        self._reject_conflicts(
            _filter_masks(exclude_names(outdated_files, recorded_masks)),
            "which an unknown model made and this input does not contain",
        )

    def reject_user_files(
        self, existing_files: Sequence[str], kinds: Collection[str], aggregate_files: Collection[str]
    ) -> None:
        """Raise `InputError` if writing `kinds` would overwrite inputs or user files, or add to user masks.

        A user-owned mask counts as a correction only in a directory that infer.py has written to before.
        """
        root, manifest = self.output_directory.root, self.output_directory.manifest
        input_paths = {path.resolve() for path in self.tasks}
        conflicting_names = [
            name
            for name in filter(manifest.has_file, self._list_file_names(kinds))
            if not manifest.checksums or (root / name).resolve() in input_paths
        ]
        conflicting_names += filter(manifest.is_user_file, aggregate_files)
        if conflicting_names:
            raise self.output_directory.make_overwrite_error(conflicting_names)
        # In a labelled dataset, training would read predictions in masks/ as ground truth.
        recorded_masks = (record.mask_name for record in manifest.records.values())
        if (root / "images").is_dir() and any(
            get_suffix(Path(name)) in IMAGE_SUFFIXES and manifest.is_user_file(name)
            for name in _filter_masks(exclude_names(existing_files, recorded_masks))
        ):
            raise InputError(f"{root / MASKS_DIRECTORY}: contains your masks; choose another output")

    def _list_file_names(self, kinds: Collection[str]) -> list[str]:
        return [task.file_names[kind] for task in self.tasks.values() for kind in kinds]

    def _reject_conflicts(self, images: Sequence[object], cause: str) -> None:
        if images and not self.overwrite:
            raise InputError(
                f"{self.output_directory.root}: contains the results of other images, {cause}: "
                f"{format_list(images, 3)}; choose another output, or remove those results with "
                "overwrite=true"
            )


def exclude_names(names: Iterable[str], excluded_names: Iterable[str]) -> list[str]:
    """Return the `names` that are not in `excluded_names`, ignoring case and Unicode form."""
    normalized_names = set(map(normalize_filename, excluded_names))
    return [name for name in names if normalize_filename(name) not in normalized_names]


def _filter_masks(names: Iterable[str]) -> list[str]:
    return [name for name in names if name.startswith(f"{MASKS_DIRECTORY}/")]
