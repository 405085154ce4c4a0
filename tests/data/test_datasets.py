"""Tests of the benchmark datasets, on synthetic files in their published layouts. Downloads use loopback."""

import hashlib
import shutil
import threading
import zipfile
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from importlib.resources import files
from pathlib import Path

import numpy as np
import pytest
from hydra.utils import instantiate
from omegaconf import OmegaConf

from jcas_torch import UNLABELLED, InputError
from jcas_torch.data.benchmarks import graz02, msrc21
from jcas_torch.data.benchmarks.download import ensure_local_copy, find_nested_path
from jcas_torch.data.validation import check_dataset
from tests.data.builders import (
    IMAGES,
    MASKS,
    make_palette_image,
    save_image,
    stack_labels,
    write_dataset,
    write_text_or_json,
)

SHARED_DATA_DIRECTORY = Path(__file__).parents[3] / "shared" / "data"


def load_dataset(name, **options):
    config = OmegaConf.create((files("jcas_torch.conf") / "dataset" / f"{name}.yaml").read_text())
    config.pop("defaults", None)
    # Call the loader outside `instantiate`, which would wrap an InputError in a Hydra exception.
    return instantiate(config, _partial_=True, **options)()


@pytest.fixture
def server_url(tmp_path, monkeypatch):
    """The base URL of a loopback HTTP server that serves `tmp_path`."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as http_server:
        threading.Thread(target=http_server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{http_server.server_port}"
        http_server.shutdown()


def write_graz_category(root, category):
    for split in ("train", "test"):
        stem = f"{category}_{split}"
        save_image(IMAGES[0], root / category / f"{stem}.image.png")
        for index, mask in enumerate([MASKS[0] % 3, MASKS[3]]):
            pil_image = make_palette_image(mask, [(0, 0, 0), (255, 0, 0), (0, 255, 0)])
            save_image(pil_image, root / category / f"{stem}.mask.{index}.png")
        (root / f"{stem}.txt").write_text(stem)
    return root


def test_graz_downloads_once(tmp_path, server_url):
    archives = {}
    for name in graz02.CLASS_NAMES:
        archive = Path(
            shutil.make_archive(tmp_path / name, "zip", write_graz_category(tmp_path / name, name))
        )
        archives[f"{server_url}/{archive.name}"] = f"md5:{hashlib.md5(archive.read_bytes()).hexdigest()}"
    graz02.load(archives=archives)
    (tmp_path / "cars.zip").unlink()
    splits = graz02.load(archives=archives)
    assert splits.legend.names == ("background", "bike", "car", "person")
    assert not splits.notes
    visible = (MASKS[0] == 1) | (MASKS[3] == 1)
    np.testing.assert_array_equal(stack_labels(splits.test), [label * visible for label in (1, 2, 3)])


def test_graz_with_one_category_adds_note(tmp_path):
    splits = load_dataset("graz02", root=str(write_graz_category(tmp_path, "people")))
    assert splits.legend.names == ("background", "person")
    assert "Only people" in splits.notes[0]


def test_download_error_names_url_and_cache_directory(tmp_path, server_url, cache_directory):
    archives = {f"{server_url}/a.zip": None}
    with pytest.raises(InputError, match=f"(?s)into {cache_directory / 'set'}.*{server_url}/a.zip"):
        ensure_local_copy("set", None, archives)
    with zipfile.ZipFile(cache_directory / "set/a.zip", "w") as archive:
        archive.writestr("b.txt", "manual copy")
    assert (ensure_local_copy("set", None, archives) / "a/b.txt").read_text() == "manual copy"


@pytest.mark.parametrize(
    ("checksum", "error_pattern"), [("md5:" + "0" * 32, "does not match"), (None, "delete it")]
)
def test_corrupt_download_is_not_extracted(tmp_path, server_url, cache_directory, checksum, error_pattern):
    (tmp_path / "a.zip").write_text("<html>moved</html>")
    with pytest.raises(InputError, match=error_pattern):
        ensure_local_copy("set", None, {f"{server_url}/a.zip": checksum})
    assert not any(path.is_dir() for path in (cache_directory / "set").iterdir())


def test_archive_extracts_only_inside_target_directory(tmp_path, server_url, cache_directory):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("../../../up.txt", "")
        archive.writestr(str(tmp_path / "absolute.txt"), "")
    ensure_local_copy("set", None, {f"{server_url}/a.zip": None})
    assert (
        len(list((cache_directory / "set/a").rglob("*.txt")))
        == len(list(cache_directory.rglob("*.txt")))
        == 2
    )
    assert not (tmp_path / "absolute.txt").exists()


def test_nested_search_returns_shallowest_visible_match(tmp_path):
    for name in "__MACOSX/Train.txt", "a/b/c/Train.txt", "z/y/train.TXT":
        write_text_or_json(tmp_path / name, "")
    assert find_nested_path(tmp_path, "Train.txt") == tmp_path / "z/y/train.TXT"
    assert find_nested_path(tmp_path, "Test.txt") is None


def test_msrc_loads_splits_and_maps_colours(tmp_path):
    colours = np.array(
        [(0, 0, 0), msrc21.CLASS_COLOURS["sky"], msrc21.CLASS_COLOURS["cow"], (128, 0, 128)], np.uint8
    )
    write_dataset(
        tmp_path / "MSRC_v2", colours[np.array(MASKS)], "GroundTruth/{}_s_GT.bmp", "Images/{}_s.bmp"
    )
    for index, name in enumerate(msrc21.SPLIT_LIST_FILENAMES.values()):
        (tmp_path / name).write_text(f"{index}_s.bmp\r\n")
    splits = load_dataset("msrc21", root=str(tmp_path))
    assert splits.test.stems == ["2_s"]
    np.testing.assert_array_equal(splits.train[0][1], np.array([UNLABELLED, 5, 3, UNLABELLED])[MASKS[0]])


def test_camvid_maps_void_and_rejects_unknown_values(tmp_path):
    write_dataset(
        tmp_path / "archive/CamVid", [mask + 8 for mask in MASKS], "trainannot/{}.png", "train/{}.png"
    )
    splits = load_dataset("camvid", root=str(tmp_path))
    np.testing.assert_array_equal(
        stack_labels(splits.train), np.array([8, 9, 10, UNLABELLED])[np.array(MASKS)]
    )
    save_image(MASKS[1] + 9, tmp_path / "archive/CamVid/trainannot/1.png")
    with pytest.raises(InputError, match=r"1\.png: 12 is not a class"):
        check_dataset(splits)


@pytest.mark.parametrize("name", ["graz02", "msrc21", "camvid", "corel", "folder"])
def test_invalid_root_error_names_path(tmp_path, name):
    with pytest.raises(InputError, match=str(tmp_path)):
        load_dataset(name, root=str(tmp_path))


def test_corel_loads_from_cache_and_shuffles_by_seed(cache_directory):
    with pytest.raises(InputError, match=str(cache_directory / "corel" / "images")):
        load_dataset("corel")
    write_dataset(cache_directory / "corel", test_txt="p0")
    assert load_dataset("corel").test.stems == ["p0"]
    shuffled_splits = [load_dataset("corel", shuffle=seed) for seed in range(4)]
    assert all(
        sorted(splits.train.stems + splits.test.stems) == ["p0", "p1", "p2", "p3"]
        for splits in shuffled_splits
    )
    assert len({tuple(splits.train.stems) for splits in shuffled_splits}) > 1


def test_demo_is_seeded_and_written_once(tmp_path, monkeypatch):
    from skimage import data

    assert all((Path(data.__file__).parent / f"{name}.png").exists() for name in ("grass", "gravel", "brick"))
    cached = load_dataset("demo")
    monkeypatch.setenv("JCAS_CACHE", str(tmp_path))
    regenerated = load_dataset("demo")
    assert (len(regenerated.train), len(regenerated.test)) == (16, 8)
    assert all(
        class_count.image_count == 16 and class_count.pixel_fraction > 0.2
        for class_count in check_dataset(regenerated).classes
    )
    assert regenerated.test[7][0].equal(cached.test[7][0])
    (tmp_path / "demo/test.txt").unlink()
    assert load_dataset("demo").test is None


@pytest.mark.parametrize("name", [".", "typo"])
def test_demo_rejects_root_without_writing(tmp_path, name):
    with pytest.raises(InputError, match="add dataset=folder"):
        load_dataset("demo", root=str(tmp_path / name))
    assert not any(tmp_path.iterdir())


@pytest.mark.skipif(not SHARED_DATA_DIRECTORY.is_dir(), reason="needs local copies of the datasets")
@pytest.mark.parametrize(
    ("name", "expected_sizes", "expected_class_count"),
    [
        ("graz02", [177, 177], 2),
        ("corel", [45, 10, 45], 7),
        ("msrc21", [276, 59, 256], 21),
        ("camvid", [367, 101, 233], 11),
    ],
)
def test_real_datasets_have_expected_split_sizes_and_classes(name, expected_sizes, expected_class_count):
    splits = load_dataset(name, root=str(SHARED_DATA_DIRECTORY / name))
    assert [len(split) for _, split in splits.items()] == expected_sizes
    assert (
        sum(class_count.image_count > 0 for class_count in check_dataset(splits).classes)
        == expected_class_count
    )
