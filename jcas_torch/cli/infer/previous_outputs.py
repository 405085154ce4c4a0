"""Detection of the files in an input directory that are the results of an earlier run."""

from collections.abc import Collection
from functools import cache
from pathlib import Path

from jcas_torch.cli.infer.output_directory import DETACHED_DIRECTORY, OUTPUT_DIRECTORIES
from jcas_torch.data.results.manifest import MASKS_DIRECTORY, Manifest, has_manifest, normalize_filename
from jcas_torch.utils.filesystem import remove_suffix


def find_previous_outputs(paths: Collection[Path], input_directory: Path) -> set[Path]:
    """Return those of `paths`, which are under `input_directory`, that belong to an output directory.

    The user's own images may share a subdirectory with the results, so each file is checked by the manifest.
    """
    outputs = set()

    @cache
    def load_manifest(root: Path) -> tuple[Manifest, set[str], set[str]] | None:
        """Return the manifest of `root`, its file names, and the stems that a corrected mask may have."""
        if not has_manifest(root):
            return None
        manifest = Manifest(root)
        manifest.load_entries()
        names = {
            normalize_filename(name) for record in manifest.records.values() for name in record.file_names
        }
        stems = [
            *(record.stem for record in manifest.records.values()),
            *(remove_suffix(path.relative_to(input_directory)).as_posix() for path in paths),
        ]
        return manifest, names, {normalize_filename(f"{MASKS_DIRECTORY}/{stem}") for stem in stems}

    for path in paths:
        for parent in path.relative_to(input_directory).parents[:-1]:
            root = input_directory / parent.parent
            if parent.name in (*OUTPUT_DIRECTORIES, DETACHED_DIRECTORY) and (entry := load_manifest(root)):
                manifest, names, mask_stems = entry
                name = path.relative_to(root)
                if (
                    parent.name == DETACHED_DIRECTORY
                    or normalize_filename(name.as_posix()) in names
                    or normalize_filename(remove_suffix(name).as_posix()) in mask_stems
                    or manifest.is_generated_file(name.as_posix())
                ):
                    outputs.add(path)
    return outputs
