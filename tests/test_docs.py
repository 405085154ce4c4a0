"""Run the examples of the README and the docs, page by page, on a tiny dataset with few boosting rounds."""

import csv
import doctest
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.nn import functional as F

import jcas_torch
from jcas_torch import UNLABELLED, RandomField, Segmenter, presets
from jcas_torch.features.cache import ImageFeatures
from jcas_torch.features.visual_words.descriptors import DESCRIPTORS
from jcas_torch.field.learning.graph_example import FieldExample, LabelledGraph
from jcas_torch.field.potentials.bottom_up import PotentialSum, UnaryPotential
from jcas_torch.unary.pixel import classifier
from tests.cli.commands import (
    assert_success,
    make_small_model_arguments,
    read_json,
    run_command,
    run_train_command,
)
from tests.scenes import PIXEL_TRAINING_STEPS, make_labelled_images, make_small_segmenter, write_dataset

REPOSITORY_ROOT = Path(__file__).parents[1]
DOCUMENTATION_PAGES = [REPOSITORY_ROOT / "README.md", *sorted(REPOSITORY_ROOT.glob("docs/*.md"))]
ARCHITECTURE_PAGE = REPOSITORY_ROOT / "docs/architecture.md"
parametrize_pages = pytest.mark.parametrize("page", DOCUMENTATION_PAGES, ids=lambda page: page.name)

EXAMPLE_IMAGES, EXAMPLE_MASKS = map(torch.stack, zip(*make_labelled_images(range(4)), strict=True))


def find_code_blocks(page):
    return re.findall(r"^```(\w*)\n(.*?)^```", page.read_text("utf-8"), re.MULTILINE | re.DOTALL)


def make_example_namespace():
    """Return the variables that the examples assume to be defined."""
    box = {
        "boxes": torch.tensor([[2, 2, 20, 20]]),
        "labels": torch.tensor([1]),
        "scores": torch.tensor([0.9]),
    }
    return {
        "images": EXAMPLE_IMAGES,
        "masks": EXAMPLE_MASKS,
        "logits": F.one_hot(EXAMPLE_MASKS, 11).movedim(-1, 1).float(),
        "strokes": torch.full_like(EXAMPLE_MASKS, UNLABELLED),
        "detector": lambda images: [box] * len(images),
        "features": EXAMPLE_IMAGES[0].flatten(1).T,
        "labels": EXAMPLE_MASKS[0].flatten(),
        "styles": torch.ones(EXAMPLE_MASKS[0].numel(), 1),
    }


@pytest.fixture(scope="module")
def workspace_template(tmp_path_factory):
    directory = tmp_path_factory.mktemp("home")
    write_dataset(directory / "my_data", test=0)
    write_dataset(directory / "new", train=2, test=0)
    shutil.copytree(directory / "new/images", directory / "photos")
    assert_success(run_train_command(directory / "my_data", directory / "runs/mine"))
    return directory


@pytest.fixture
def workspace(workspace_template, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(workspace_template, tmp_path / "home"))
    monkeypatch.setattr("jcas_torch.boosting.booster.MAX_DEFAULT_ROUNDS", 32)
    for config_name in "MASK_TRAINING_CONFIG", "SCRIBBLE_TRAINING_CONFIG":
        monkeypatch.setattr(
            classifier,
            config_name,
            replace(getattr(classifier, config_name), steps=PIXEL_TRAINING_STEPS),
        )


def run_shell_line(line):
    program, *arguments = shlex.split(line, comments=True)
    if program == "make":
        assert re.search(rf"^{arguments[0]}:", (REPOSITORY_ROOT / "Makefile").read_text(), re.MULTILINE)
    elif program == "torchrun":
        arguments = [
            str(REPOSITORY_ROOT / argument) if argument.endswith(".py") else argument
            for argument in arguments
        ]
        command = [
            sys.executable,
            "-m",
            "torch.distributed.run",
            "--local-addr=127.0.0.1",
            *arguments,
            *(make_small_model_arguments() if "dataset=folder" in arguments else ["device=cpu"]),
        ]
        subprocess.run(command, check=True, capture_output=True)
    elif program == "python" and arguments[0].startswith("benchmarks/"):
        # Benchmarks need the real datasets and many minutes, so only their argument parsing is tested.
        with pytest.MonkeyPatch.context() as patch:
            patch.syspath_prepend(REPOSITORY_ROOT / "benchmarks")
            patch.setattr(sys, "argv", [*arguments, "--help"])
            with pytest.raises(SystemExit, match="0"):
                runpy.run_path(REPOSITORY_ROOT / arguments[0], run_name="__main__")
    elif program == "python" and arguments[0].startswith("examples/sample_"):
        runpy.run_path(REPOSITORY_ROOT / arguments[0], run_name="__main__")
    elif program == "python" and Path(arguments[0]).exists():  # A checkout copy that the page modified.
        subprocess.run([sys.executable, *arguments, "device=cpu"], check=True, capture_output=True)
    elif program in ("python", "jcas-train", "jcas-infer"):
        command = (
            arguments.pop(0).removesuffix(".py") if program == "python" else program.removeprefix("jcas-")
        )
        if "output=runs/mine" in arguments:
            shutil.rmtree("runs/mine")
        # Published datasets are unavailable here, so for those commands only the config is composed.
        assert_success(
            run_command(command, *arguments, *(["--cfg", "job"] if "dataset.root=DIR" in arguments else []))
        )
    elif program == "jcas-paint":  # tests/napari_plugin opens the window.
        assert_success(run_command("paint", *arguments, "--cfg", "job"))
    elif program == "jcas-check":  # tests/cli/test_check.py opens the window.
        assert_success(run_command("check", *arguments, "window=false"))
    else:
        assert program in ("pip", "source"), line  # `make wheel` tests installation.


def save_example_file(text, path):
    """Write `text` to `path`. For a path in the package, first copy the package to the current directory."""
    if path.parts[0] == "jcas_torch" and not Path("jcas_torch").exists():
        shutil.copytree(REPOSITORY_ROOT / "jcas_torch", "jcas_torch")
        shutil.copy(REPOSITORY_ROOT / "train.py", ".")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, "utf-8")


def run_page_examples(page):
    """Execute the code blocks of `page`, and return the resulting namespace."""
    namespace = make_example_namespace()
    for language, text in find_code_blocks(page):
        assert language in ("python", "sh", "yaml", "text"), text
        if language == "yaml" or "# Saved as" in text:
            save_example_file(text, Path(re.search("# Saved as (.*)", text)[1]))
        elif language == "python":
            exec(text, namespace)
        elif language == "sh":
            for line in text.splitlines():
                run_shell_line(line)
    return namespace


# The tutorials and the architecture page have dedicated tests.
@pytest.mark.parametrize(
    "page",
    [page for page in DOCUMENTATION_PAGES if page != ARCHITECTURE_PAGE and not page.match("tutorial-*")],
    ids=lambda page: page.name,
)
@pytest.mark.usefixtures("workspace")
def test_page_examples_run(page):
    namespace = run_page_examples(page)
    if "model" in namespace:
        assert isinstance(namespace["model"], Segmenter)


@pytest.mark.usefixtures("workspace")
def test_microscopy_tutorial_counts_and_measures_nuclei():
    def read_nucleus_rows(path):
        rows = csv.DictReader(Path(path).read_text("utf-8-sig").splitlines())
        return [row for row in rows if row["class"] == "nucleus"]

    run_page_examples(REPOSITORY_ROOT / "docs/tutorial-microscopy.md")
    sample = runpy.run_path(REPOSITORY_ROOT / "examples/sample_nuclei.py")
    section_objects = read_nucleus_rows("samples/sections_results/segmented/objects.csv")
    estimates = {
        row["group"]: row for row in read_nucleus_rows("samples/sections_results/segmented/estimates.csv")
    }
    stack_objects = read_nucleus_rows("runs/nuclei/segmented/objects.csv")
    section_area = np.prod(sample["SECTION_SHAPE"] * sample["VOXEL_SIZE_MICROMETRES"][1:])
    for name, (count, radius) in sample["SPECIMENS"].items():
        assert sum(row["image"] == f"{name}/2.tif" for row in section_objects) == pytest.approx(
            count, rel=0.2
        )
        lower, fraction, upper = (float(estimates[name][key]) for key in ("lower", "fraction", "upper"))
        assert lower < fraction < upper
        assert fraction == pytest.approx(count * np.pi * radius**2 / section_area, rel=0.2)
        volumes = [float(row["volume"]) for row in stack_objects if row["image"] == f"{name}.tif"]
        assert len(volumes) == pytest.approx(count, rel=0.2)
        assert np.median(volumes) == pytest.approx(4 / 3 * np.pi * radius**3, rel=0.25)


@pytest.mark.usefixtures("workspace")
def test_random_field_improves_tutorial_network(demo_scenes, monkeypatch):
    monkeypatch.setattr("jcas_torch.data.demo.load", lambda: demo_scenes)
    with torch.random.fork_rng():
        namespace = run_page_examples(REPOSITORY_ROOT / "docs/tutorial-network.md")
    assert namespace["after"] > namespace["before"] + 2
    assert torch.equal(
        namespace["field"](namespace["test_images"][:1], namespace["test_logits"][:1]),
        namespace["labels"][:1],
    )


@pytest.mark.usefixtures("workspace")
def test_land_cover_tutorial_reports_expected_areas():
    hectares = run_page_examples(REPOSITORY_ROOT / "docs/tutorial-land-cover.md")["hectares"]
    sample_module = runpy.run_path(REPOSITORY_ROOT / "examples/sample_land.py")
    pixel_counts = np.bincount(
        sample_module["generate_land_cover"](np.random.default_rng(0))[sample_module["make_swath_mask"]()]
    )
    assert hectares.total() == pytest.approx(pixel_counts.sum() / 100)
    assert hectares == pytest.approx(
        dict(zip(sample_module["CLASS_NAMES"], pixel_counts / 100, strict=True)), rel=0.4
    )


@pytest.mark.parametrize("name", [name for name in jcas_torch.__all__ if name != "UNLABELLED"])
@pytest.mark.usefixtures("workspace")
def test_docstring_examples_run(name):
    class_doctest, *method_doctests = doctest.DocTestFinder().find(getattr(jcas_torch, name), globs={})
    runner = doctest.DocTestRunner()
    assert runner.run(class_doctest, clear_globs=False).attempted
    for test in method_doctests:  # A method's example continues in the namespace of the class's example.
        test.globs = dict(class_doctest.globs)
        runner.run(test)
    assert not runner.failures


@pytest.mark.usefixtures("workspace")
def test_architecture_extension_examples_work(monkeypatch):
    namespace = run_page_examples(ARCHITECTURE_PAGE)
    assert read_json(Path("runs/colours/metrics.json"))["cross_validation"]["full"]["miou"] > 90

    monkeypatch.setitem(DESCRIPTORS, "extremes", namespace["compute_extremes"])
    splits = namespace["load"]("my_data")
    model = make_small_segmenter(unary={"words": dict.fromkeys(DESCRIPTORS, 0) | {"extremes": 16}}).fit(
        splits.train
    )
    image, mask = splits.test[0]
    assert (model(image[None])[0] == mask).float().mean() > 0.9

    builder, logits = RandomField(3).builder, F.one_hot(mask).movedim(-1, 0).float()
    graph, sites = builder(ImageFeatures(image), logits.contiguous(), ())
    potentials, rng = PotentialSum([UnaryPotential(), namespace["Specks"](3)]), np.random.default_rng(0)
    weights, labels = rng.random(4), rng.integers(3, size=len(graph.areas)).astype(np.uint8)
    assert potentials.build_energy(graph, weights).compute_value(labels) == pytest.approx(
        weights @ potentials.compute_features(graph, labels)
    )

    example = FieldExample(LabelledGraph.from_mask(graph, sites, mask.numpy()), potentials)
    assert namespace["Perceptron"]().learn_weights([example], np.zeros(4), rng)[0] > 0


@parametrize_pages
def test_relative_links_and_anchors_resolve(page):
    for target in re.findall(r"\]\((?!https:)(.*?)\)", page.read_text("utf-8")):
        name, _, anchor = target.partition("#")
        path = page.parent / name if name else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text("utf-8"), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings
            ], target


def test_every_setting_is_documented():
    def iterate_leaf_keys(settings):
        for key, value in settings.items():
            yield from iterate_leaf_keys(value) if isinstance(value, dict) else [key]

    inline_code = " ".join(
        re.findall(r"`([^`\n]+)`", "".join(page.read_text("utf-8") for page in DOCUMENTATION_PAGES))
    )
    settings = {
        key
        for name in presets.load_config_group("model")
        for key in iterate_leaf_keys(presets.load_preset(name).model_dump())
    }
    assert not settings - set(re.findall(r"\w+", inline_code))
