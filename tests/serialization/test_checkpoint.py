"""Loading checkpoints that are corrupt, of a newer format, or modified."""

import json
import struct

import pytest
import safetensors.torch
import torch

from jcas_torch import InputError, Segmenter
from jcas_torch.serialization import checkpoint
from tests.scenes import make_labelled_images, make_small_segmenter

SLOT_PREFIX = "unary.boosting.slots.0."


@pytest.fixture(scope="module")
def checkpoint_directory(tmp_path_factory):
    """A directory with a valid checkpoint for each kind of unary."""
    directory = tmp_path_factory.mktemp("models")
    for name in ("hybrid", "jcas"):
        make_small_segmenter(name).fit(make_labelled_images(range(2))).save(directory / name)
    return directory


@pytest.fixture
def checkpoint_path(tmp_path):
    return tmp_path / "model.safetensors"


def get_load_error(path):
    """Assert that loading `path` raises a one-line `InputError` that names it, and return the message."""
    with pytest.raises(InputError) as error_info:
        Segmenter.load(path)
    assert str(error_info.value).startswith(f"{path}: ")
    assert "\n" not in str(error_info.value)
    return str(error_info.value)


def test_round_trip_preserves_tensors_of_any_layout(checkpoint_path):
    grid = torch.arange(6.0).view(2, 3)
    tensors = {"grid": grid, "view": grid.T, "one": grid[0, 1], "none": torch.empty(0, 4), "flags": grid > 2}
    checkpoint.write_checkpoint(checkpoint_path, {"name": "é", "sizes": (1, 2)}, tensors)
    header, loaded_tensors = checkpoint.read_checkpoint(checkpoint_path)
    assert header == {"name": "é", "sizes": [1, 2]}
    torch.testing.assert_close(loaded_tensors, tensors)


def test_bit_flips_and_truncation_are_detected(checkpoint_directory, checkpoint_path):
    content = (checkpoint_directory / "hybrid").read_bytes()
    header_length = struct.unpack("<Q", content[:8])[0]
    for offset in [*range(0, header_length, 97), *range(header_length + 8, len(content), len(content) // 20)]:
        checkpoint_path.write_bytes(content[:offset] + bytes([content[offset] ^ 1]) + content[offset + 1 :])
        assert "damaged" in get_load_error(checkpoint_path)
    for length in (0, 7, header_length // 2, len(content) - 1):
        checkpoint_path.write_bytes(content[:length])
        assert "damaged" in get_load_error(checkpoint_path)


@pytest.mark.parametrize(
    ("metadata", "expected_message"),
    [
        (None, "not a jcas-torch model"),
        ({checkpoint.METADATA_KEY: "[]"}, "not a jcas-torch model"),
        ({checkpoint.METADATA_KEY: "[" * 100_000}, "not a jcas-torch model"),
        (
            {checkpoint.METADATA_KEY: json.dumps({"format": checkpoint.FORMAT_VERSION + 1})},
            "upgrade jcas-torch",
        ),
    ],
)
def test_unrecognised_and_newer_formats_are_rejected(checkpoint_path, metadata, expected_message):
    safetensors.torch.save_file({"weight": torch.ones(2)}, checkpoint_path, metadata)
    assert expected_message in get_load_error(checkpoint_path)


def test_tensor_size_beyond_file_size_is_rejected(checkpoint_path):
    header = json.dumps({"a": {"dtype": "U8", "shape": [1 << 50], "data_offsets": [0, 1 << 50]}}).encode()
    checkpoint_path.write_bytes(struct.pack("<Q", len(header)) + header)
    assert "damaged" in get_load_error(checkpoint_path)


def test_loading_executes_no_code_from_file(checkpoint_directory, checkpoint_path, tmp_path):
    class FileCreatingPickle:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    torch.save(FileCreatingPickle(), checkpoint_path)
    assert "damaged" in get_load_error(checkpoint_path)
    header, tensors = checkpoint.read_checkpoint(checkpoint_directory / "hybrid")
    header["settings"]["unary"] |= {"_target_": "builtins.open", "_args_": [str(tmp_path / "ran"), "w"]}
    checkpoint.write_checkpoint(checkpoint_path, header, tensors)
    assert "_target_" in get_load_error(checkpoint_path)
    assert not (tmp_path / "ran").exists()


def test_local_path_as_backbone_name_is_rejected(checkpoint_directory, checkpoint_path, tmp_path):
    header, tensors = checkpoint.read_checkpoint(checkpoint_directory / "hybrid")
    header["settings"]["unary"]["backbone"] = {"name": f"local-dir:{tmp_path}"}
    checkpoint.write_checkpoint(checkpoint_path, header, tensors)
    assert "backbone.name" in get_load_error(checkpoint_path)


@pytest.mark.parametrize(
    ("preset", "name", "modify"),
    [
        ("hybrid", SLOT_PREFIX + "kind", lambda t: t + 100),
        ("hybrid", SLOT_PREFIX + "kind", lambda t: t[:0]),
        ("hybrid", SLOT_PREFIX + "members", lambda t: t[:, :8]),
        ("hybrid", SLOT_PREFIX + "members", lambda t: t[:1]),
        ("hybrid", SLOT_PREFIX + "booster.features", lambda t: t + 10**9),
        ("hybrid", SLOT_PREFIX + "booster.features", lambda t: t - 10**9),
        ("hybrid", SLOT_PREFIX + "booster.features", lambda t: t[:, :2]),
        ("hybrid", SLOT_PREFIX + "booster.thresholds", lambda t: t[:1]),
        ("hybrid", SLOT_PREFIX + "booster.rise", lambda t: t[:1]),
        ("hybrid", SLOT_PREFIX + "booster.rise", lambda t: t * torch.nan),
        ("hybrid", SLOT_PREFIX + "booster.base", lambda t: torch.empty(0, 1 << 40)),
        ("hybrid", "extractors.words.stride", lambda t: t * 0),
        ("hybrid", "extractors.words.stride", lambda t: t + 10**9),
        ("hybrid", "extractors.words.stride", None),
        ("hybrid", "scale.low", lambda t: t[:0]),
        ("hybrid", "scale.low", lambda t: t[0]),
        ("hybrid", "confidence.terms", lambda t: t[:1]),
        ("hybrid", "tone.exemplars", lambda t: t[:, :3]),
        ("hybrid", "tone.exemplars", lambda t: t[:, :, :2]),
        ("hybrid", "field.model.full", lambda t: t[:3]),
        ("hybrid", "field.builder.temperature", lambda t: t * 0),
        ("jcas", "extractors.sift_words.codebook.centres", lambda t: t.repeat(2, 1)),
        ("jcas", "unary.svm.weight", lambda t: t[:, :1]),
    ],
)
def test_invalid_tensors_with_valid_checksum_are_rejected(
    checkpoint_directory, checkpoint_path, preset, name, modify
):
    header, tensors = checkpoint.read_checkpoint(checkpoint_directory / preset)
    original = tensors.pop(name)
    checkpoint.write_checkpoint(
        checkpoint_path, header, tensors | ({name: modify(original)} if modify else {})
    )
    assert "damaged" in get_load_error(checkpoint_path)


@pytest.mark.parametrize(
    ("preset", "modify"),
    [
        ("hybrid", lambda header: header["settings"]["field"].update(words=10**15)),
        ("hybrid", lambda header: header["settings"]["field"].update(words=10**30)),
        ("hybrid", lambda header: header["legend"].update(names=["a", "b"], values=[0, 1])),
        ("hybrid", lambda header: header["legend"].update(values=[0, 1, 10**9])),
        ("hybrid", lambda header: header.update(styles=["a", "b", "c"])),
        ("jcas", lambda header: header["settings"]["unary"].update(bin_size=10**9)),
    ],
)
def test_invalid_headers_with_valid_checksum_are_rejected(
    checkpoint_directory, checkpoint_path, preset, modify
):
    header, tensors = checkpoint.read_checkpoint(checkpoint_directory / preset)
    modify(header)
    checkpoint.write_checkpoint(checkpoint_path, header, tensors)
    assert "damaged" in get_load_error(checkpoint_path)
