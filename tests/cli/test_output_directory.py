"""The output directory of infer.py stays consistent across repeated, interrupted and conflicting runs."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from jcas_torch import InputError, Segmenter
from jcas_torch.cli.infer.output_directory import OutputDirectory
from jcas_torch.data.results.manifest import MANIFEST_NAME, Manifest
from jcas_torch.data.results.reader import read_results
from jcas_torch.io.legend import Legend
from tests.cli.commands import (
    assert_input_error,
    assert_success,
    read_file_tree,
    read_json,
    read_summary,
    run_infer_command,
)
from tests.data.builders import save_image
from tests.scenes import make_scene, read_image_array

OPTIONAL_OUTPUT_ARGUMENTS = "overlays=true", "probabilities=true"

LEGEND = Legend.from_classes(["a", "b"])
LEGEND_LINE = '{"legend": {"names": ["a", "b"], "values": [0, 1], "palette": null}}'

RELEASED_RECORD = {
    "source": "../day1/a.png",
    "digest": "16" * 32,
    "recipe": {"model": "7f" * 32, "style": None, "resample": True, "round_classes": []},
    "stem": "a",
    "names": {
        "masks": "masks/a.png",
        "overlays": "overlays/a.png",
        "probabilities": "probabilities/a.npy",
        "objects": "objects/a.tif",
        "measurements": "measurements/a.csv",
    },
    "files": {"masks/a.png": "c6" * 32},
    "summary": {
        "image": "a.png",
        "pixels": {"0": 9, "1": 3},
        "expected": {"0": 8.5, "1": 2.0},
        "novelty": 0.5,
    },
}
"""A line of `.jcas-results`, with the fields that the released versions write."""


def write_images(directory, **seeds):
    for name, seed in seeds.items():
        save_image(make_scene(seed)[0], directory / f"{name}.png")
    return directory


def read_summary_images(directory):
    return {row["image"] for row in read_summary(directory)}


def read_output_files(directory):
    return {name: content for name, content in read_file_tree(directory).items() if not name.startswith(".")}


def convert_to_released_record(record):
    """Return the line for `record` with only the fields and the file kinds of `RELEASED_RECORD`."""
    record["recipe"] = {key: record["recipe"].get(key, []) for key in RELEASED_RECORD["recipe"]}
    record["names"] = {kind: record["names"][kind] for kind in RELEASED_RECORD["names"]}
    record["files"] = {
        name: record["files"][name] for name in record["names"].values() if name in record["files"]
    }
    return json.dumps({key: record[key] for key in RELEASED_RECORD})


def convert_to_released_layout(directory):
    """Split the manifest into the two files of earlier releases, as two ranks would have written them."""
    lines = (directory / MANIFEST_NAME).read_text().split("\n")
    (directory / MANIFEST_NAME).unlink()
    records = [convert_to_released_record(json.loads(line)) for line in lines if line.startswith('{"source"')]
    shutil.rmtree(directory / ".jcas-measurements", ignore_errors=True)
    checksums = [line for line in lines if line and not line.startswith("{")]
    (directory / ".jcas-results").write_text("".join(f"\n{record}" for record in records))
    (directory / ".jcas-written").write_text("".join(f"\n{checksum}" for checksum in checksums[::2]))
    (directory / ".jcas-written-1").write_text("".join(f"\n{checksum}" for checksum in checksums[1::2]))


@pytest.fixture
def day1_directory(tmp_path):
    return write_images(tmp_path / "day1", a=0, b=1, c=2)


@pytest.fixture
def other_run_directory(run_directory, tmp_path):
    """A run directory whose model predicts different probabilities."""
    model = Segmenter.load(run_directory / "model.safetensors")
    model.scale.high *= torch.tensor([1.1, 1, 0.9])
    model.save(tmp_path / "other/model.safetensors")
    return tmp_path / "other"


def test_only_new_changed_or_missing_images_are_reprocessed(
    run_directory, day1_directory, tmp_path, output_directory
):
    assert_success(run_infer_command(run_directory, day1_directory, output_directory))
    assert "Wrote 0 of 3" in assert_success(
        run_infer_command(run_directory, day1_directory, output_directory)
    )
    write_images(day1_directory, b=5, d=3)
    (output_directory / "masks/c.png").unlink()
    assert "Wrote 3 of 4" in assert_success(
        run_infer_command(run_directory, day1_directory, output_directory)
    )
    assert "Wrote 4 of 4" in assert_success(
        run_infer_command(run_directory, day1_directory, output_directory, *OPTIONAL_OUTPUT_ARGUMENTS)
    )
    assert_success(
        run_infer_command(run_directory, day1_directory, tmp_path / "fresh", *OPTIONAL_OUTPUT_ARGUMENTS)
    )
    assert read_output_files(output_directory) == read_output_files(tmp_path / "fresh")


def test_resume_after_interrupt_skips_completed_images(
    run_directory, day1_directory, tmp_path, output_directory, monkeypatch
):
    original_commit = OutputDirectory.commit_file

    def interrupt_commit(directory, name, staged_file):
        if name == "overlays/b.png":
            raise KeyboardInterrupt
        return original_commit(directory, name, staged_file)

    with monkeypatch.context() as patch:
        patch.setattr(OutputDirectory, "commit_file", interrupt_commit)
        assert (
            run_infer_command(
                run_directory, day1_directory, output_directory, *OPTIONAL_OUTPUT_ARGUMENTS
            ).status
            == 130
        )
    with (output_directory / MANIFEST_NAME).open("a") as manifest_file:
        manifest_file.write('\n{"source": "../da')
    # The missing overlay is drawn from its mask.
    assert "Wrote 1 of 3" in assert_success(
        run_infer_command(run_directory, day1_directory, output_directory, *OPTIONAL_OUTPUT_ARGUMENTS)
    )
    assert_success(
        run_infer_command(run_directory, day1_directory, tmp_path / "fresh", *OPTIONAL_OUTPUT_ARGUMENTS)
    )
    assert read_output_files(output_directory) == read_output_files(tmp_path / "fresh")


def test_moved_input_directory_is_not_reprocessed(run_directory, day1_directory, tmp_path, output_directory):
    assert_success(run_infer_command(run_directory, day1_directory, output_directory))
    assert "Wrote 0 of 3" in assert_success(
        run_infer_command(run_directory, day1_directory.rename(tmp_path / "monday"), output_directory)
    )


def test_second_input_is_merged_unless_names_collide(
    run_directory, day1_directory, tmp_path, output_directory
):
    assert_success(run_infer_command(run_directory, day1_directory, output_directory))
    assert_success(run_infer_command(run_directory, write_images(tmp_path / "day2", d=3), output_directory))
    assert read_summary_images(output_directory) == {"a.png", "b.png", "c.png", "d.png"}
    original_files = read_file_tree(output_directory)
    day3_directory = write_images(tmp_path / "day3", a=6, e=7)
    assert str(day1_directory / "a.png") in assert_input_error(
        run_infer_command(run_directory, day3_directory, output_directory)
    )
    assert read_file_tree(output_directory) == original_files
    assert_success(run_infer_command(run_directory, day3_directory, output_directory, "overwrite=true"))
    assert len(read_summary_images(output_directory)) == 5
    assert (read_image_array(output_directory / "masks/a.png") == make_scene(6)[1]).mean() > 0.8


def test_different_model_replaces_all_previous_outputs(
    run_directory, other_run_directory, day1_directory, tmp_path, output_directory
):
    save_image(make_scene(0)[1], tmp_path / "truth/a.png")
    assert_success(
        run_infer_command(
            run_directory, day1_directory, output_directory, *OPTIONAL_OUTPUT_ARGUMENTS, "masks=truth"
        )
    )
    original_files = read_file_tree(output_directory)
    assert "another model made" in assert_input_error(
        run_infer_command(other_run_directory, day1_directory / "a.png", output_directory)
    )
    assert read_file_tree(output_directory) == original_files
    assert_success(run_infer_command(other_run_directory, day1_directory, output_directory))
    assert_success(run_infer_command(other_run_directory, day1_directory, tmp_path / "fresh"))
    assert read_output_files(output_directory) == read_output_files(tmp_path / "fresh")
    assert read_output_files(output_directory)["summary.csv"] != original_files["summary.csv"]


def test_incompatible_model_preserves_existing_results(
    run_directory, day1_directory, tmp_path, output_directory
):
    assert_success(run_infer_command(run_directory, day1_directory, output_directory))
    original_files = read_file_tree(output_directory)
    model = Segmenter.load(run_directory / "model.safetensors")
    model.scale.high = model.scale.low + 1e-4
    model.save(tmp_path / "model.safetensors")
    assert "is unchanged" in assert_input_error(run_infer_command(tmp_path, day1_directory, output_directory))
    assert read_file_tree(output_directory) == original_files


def test_corrected_mask_is_preserved_without_conflict(
    run_directory, other_run_directory, day1_directory, tmp_path, output_directory
):
    save_image(make_scene(0)[1], tmp_path / "truth/a.png")
    save_image(make_scene(1)[1], tmp_path / "truth/b.png")
    assert_success(run_infer_command(run_directory, day1_directory, output_directory, "masks=truth"))
    scores, corrected_mask = read_json(output_directory / "metrics.json"), make_scene(9)[1]
    save_image(corrected_mask, output_directory / "masks/a.png")
    assert_success(run_infer_command(run_directory, day1_directory, output_directory, "masks=truth"))
    assert read_json(output_directory / "metrics.json") == scores
    for model_directory in run_directory, other_run_directory:
        assert "Kept your corrections of masks/a.png" in assert_success(
            run_infer_command(model_directory, write_images(day1_directory, d=3), output_directory)
        )
        assert (read_image_array(output_directory / "masks/a.png") == corrected_mask).all()
        assert len(read_summary_images(output_directory)) == 4


def test_missing_records_reprocess_images_without_data_loss(run_directory, day1_directory, output_directory):
    assert_success(run_infer_command(run_directory, day1_directory, output_directory))
    convert_to_released_layout(output_directory)
    (output_directory / ".jcas-results").unlink()
    assert "unknown model" in assert_input_error(
        run_infer_command(run_directory, day1_directory / "a.png", output_directory)
    )
    assert "Wrote 3 of 3" in assert_success(
        run_infer_command(run_directory, day1_directory, output_directory)
    )


def test_skipped_image_files_are_reported(run_directory, day1_directory, output_directory):
    shutil.copy(day1_directory / "a.png", day1_directory / "scan.dat")
    (day1_directory / "slide.czi").touch()
    stdout = assert_success(run_infer_command(run_directory, day1_directory, output_directory))
    assert "scan.dat" in stdout
    assert "slide.czi" in stdout
    assert len(read_summary_images(output_directory)) == 3


def test_released_manifest_entries_are_migrated(tmp_path):
    record, checksum = (
        RELEASED_RECORD | {"recipe": RELEASED_RECORD["recipe"] | {"round_classes": [1]}},
        "c6" * 32,
    )
    (tmp_path / ".jcas-results").write_text(f"\n{json.dumps(record)}")
    (tmp_path / ".jcas-written").write_text(f"\n{checksum}")
    manifest = Manifest(tmp_path)
    manifest.load_entries()
    assert manifest.checksums == {checksum}
    assert manifest.records["a.png"].summary.pixels == {0: 9, 1: 3}
    derivation = manifest.records["a.png"].derivation
    assert (derivation.mask_checksum, derivation.object_options.split_labels) == (checksum, (1,))
    manifest.replace_records(manifest.records.values(), LEGEND)
    assert list(read_file_tree(tmp_path)) == [MANIFEST_NAME]
    rewritten = Manifest(tmp_path)
    rewritten.load_entries()
    assert (rewritten.records, rewritten.checksums, rewritten.legend) == (
        manifest.records,
        {checksum},
        LEGEND,
    )


def test_released_layout_is_resumed_and_its_corrections_are_kept(run_directory, day1_directory):
    output_directory = day1_directory / "results"
    assert_success(run_infer_command(run_directory, day1_directory, output_directory))
    convert_to_released_layout(output_directory)
    corrected_mask = make_scene(9)[1]
    save_image(corrected_mask, output_directory / "masks/a.png")
    write_images(day1_directory, b=5)
    stdout = assert_success(run_infer_command(run_directory, day1_directory, output_directory))
    assert "Wrote 1 of 3" in stdout
    assert "Kept your corrections of masks/a.png;" in stdout
    assert (read_image_array(output_directory / "masks/a.png") == corrected_mask).all()
    assert (read_image_array(output_directory / "masks/b.png") == make_scene(5)[1]).mean() > 0.8
    assert [path.name for path in output_directory.glob(".*")] == [MANIFEST_NAME]
    assert "Wrote 0 of 3" in assert_success(
        run_infer_command(run_directory, day1_directory, output_directory)
    )


def test_manifest_rewrite_keeps_checksums_of_concurrent_command(tmp_path):
    manifest = Manifest(tmp_path)
    manifest.load_entries()
    Manifest(tmp_path, rank=1).add_checksum("ab" * 32)
    manifest.replace_records([], LEGEND)
    assert read_file_tree(tmp_path) == {MANIFEST_NAME: f"{'ab' * 32}\n{LEGEND_LINE}".encode()}


@pytest.mark.parametrize(
    ("method", "file_name"),
    [
        ("replace", MANIFEST_NAME),
        ("unlink", ".jcas-written"),
        ("unlink", ".jcas-written-1"),
        ("unlink", ".jcas-results"),
    ],
)
def test_interrupted_manifest_migration_keeps_corrections_and_results(
    run_directory, other_run_directory, day1_directory, output_directory, monkeypatch, method, file_name
):
    assert_success(run_infer_command(run_directory, day1_directory, output_directory))
    convert_to_released_layout(output_directory)
    save_image(make_scene(9)[1], output_directory / "masks/a.png")
    corrected_bytes, original_method = (output_directory / "masks/a.png").read_bytes(), getattr(Path, method)
    uninterrupted_directory = shutil.copytree(output_directory, output_directory.with_name("uninterrupted"))
    assert_success(run_infer_command(run_directory, day1_directory, uninterrupted_directory))

    def interrupt_at_file(path, *arguments):
        if path.name == file_name:
            raise KeyboardInterrupt
        return original_method(path, *arguments)

    with monkeypatch.context() as patch:
        patch.setattr(Path, method, interrupt_at_file)
        assert run_infer_command(run_directory, day1_directory, output_directory).status == 130
    assert "Wrote 0 of 3" in assert_success(
        run_infer_command(run_directory, day1_directory, output_directory)
    )
    assert read_output_files(output_directory) == read_output_files(uninterrupted_directory)
    assert [path.name for path in output_directory.glob(".*")] == [MANIFEST_NAME]
    assert "Kept your corrections of masks/a.png;" in assert_success(
        run_infer_command(other_run_directory, day1_directory, output_directory, "overwrite=true")
    )
    assert read_output_files(output_directory)["masks/a.png"] == corrected_bytes


@pytest.mark.parametrize("backup_name", [".jcas-written.bak", ".jcas-results-old", f"{MANIFEST_NAME}~"])
def test_manifest_backup_is_neither_read_nor_deleted(tmp_path, backup_name):
    (tmp_path / backup_name).write_text(json.dumps(RELEASED_RECORD))
    manifest = Manifest(tmp_path)
    manifest.load_entries()
    assert not manifest.records
    manifest.replace_records([], LEGEND)
    assert (tmp_path / backup_name).exists()


@pytest.mark.parametrize("is_released_layout", [False, True])
def test_read_results_gives_legend_sources_groups_and_corrections(
    run_directory, day1_directory, output_directory, is_released_layout
):
    write_images(day1_directory / "treated", d=3)
    assert_success(run_infer_command(run_directory, day1_directory, output_directory))
    if is_released_layout:
        convert_to_released_layout(output_directory)
    save_image(make_scene(9)[1], output_directory / "masks/a.png")
    legend, results = read_results(output_directory)
    expected_legend = Segmenter.load(run_directory / "model.safetensors").legend
    assert (legend.names, legend.values) == (expected_legend.names, expected_legend.values)
    assert legend.colours == expected_legend.colours
    assert [(result.image_path, result.group, result.is_corrected) for result in results] == [
        (day1_directory / "a.png", "", True),
        (day1_directory / "b.png", "", False),
        (day1_directory / "c.png", "", False),
        (day1_directory / "treated/d.png", "treated", False),
    ]
    for result in results:
        assert (result.open_labels() == read_image_array(result.mask_path)).all()
    results[0].check_image()
    write_images(day1_directory, a=7)
    with pytest.raises(InputError, match="moved or modified"):
        results[0].check_image()
