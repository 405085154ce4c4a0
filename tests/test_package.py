import ast
import os
import re
import subprocess
import sys
import tomllib
from graphlib import TopologicalSorter
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest
import torch
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

import jcas_torch

REPOSITORY_ROOT = Path(__file__).parents[1]
SOURCE_FILES = sorted((REPOSITORY_ROOT / "jcas_torch").rglob("*.py"))
EMPTY_TORCH_MODULE = torch.nn.Module()

IMPORT_SCRIPT = """
import sys, threading

def record_process_start(event, arguments):
    if event in ("subprocess.Popen", "os.fork", "os.posix_spawn", "os.exec", "os.system"):
        started.append((event, arguments[:2]))

started = []
import jcas_torch
assert "torch" not in sys.modules
import torch  # Before the hook: torch starts processes to locate libraries.
sys.addaudithook(record_process_start)
from jcas_torch import *
Segmenter.preset("hybrid")
import multiprocessing
assert not started and not multiprocessing.active_children() and threading.active_count() == 1, started
assert "hydra" not in sys.modules
"""

UNGUARDED_SCRIPT = """
import multiprocessing, sys
print("started", flush=True)
sys.modules["triton"] = None
import torch
from tests.scenes import make_labelled_images, make_small_segmenter
from tests.workers import start_graph_cut_workers

torch.set_num_threads(2)
model = make_small_segmenter().fit(make_labelled_images(range(4)))
[(image, mask)] = make_labelled_images([4])
assert (model(image[None])[0] == mask).float().mean() > 0.9
start_graph_cut_workers()
assert multiprocessing.active_children()
"""
"""A user script forced to use two worker processes. `multiprocessing` workers would each rerun it."""

FORK_SCRIPT = """
import torch
from tests.scenes import make_labelled_images, make_small_segmenter

model = make_small_segmenter().fit(make_labelled_images(range(4)))
image = make_labelled_images([4])[0][0][None]
loader = torch.utils.data.DataLoader(
    [0], None, collate_fn=lambda _: model(image), num_workers=1, multiprocessing_context="fork"
)
assert next(iter(loader)).equal(model(image))
"""

LAYER_ORDER = (
    "errors constants settings metrics geometry utils runtime serialization io data preprocessing features "
    "model_selection boosting unary field inference presets training segmenter interactive measurement "
    "reporting point_check napari_plugin cli"
)
"""Each layer may import only from the layers before it."""

THREAD_POOL_SCRIPT = """
from concurrent.futures import ThreadPoolExecutor
from tests.scenes import make_labelled_images, make_small_segmenter

model = make_small_segmenter().fit(make_labelled_images(range(4)))
images = [image[None].tile(6, 6) for image, _ in make_labelled_images(range(16))]
assert all(a.equal(b) for a, b in zip(map(model, images), ThreadPoolExecutor(4).map(model, images)))
"""


def test_import_starts_no_process_and_does_not_load_hydra():
    process = subprocess.run([sys.executable, "-c", IMPORT_SCRIPT], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr


def test_public_names_are_exported():
    names = {"UNLABELLED", "FolderDataset", "InputError", "LiveSegmenter", "RandomField", "Segmenter"}
    assert names <= set(jcas_torch.__all__)
    assert all(getattr(jcas_torch, name) for name in jcas_torch.__all__)
    with pytest.raises(AttributeError, match="Segmentor"):
        _ = jcas_torch.Segmentor


def test_script_runs_without_main_guard_or_triton(tmp_path):
    (script := tmp_path / "script.py").write_text(UNGUARDED_SCRIPT)
    environment = os.environ | {"PYTHONPATH": str(REPOSITORY_ROOT)}
    process = subprocess.run([sys.executable, script], capture_output=True, text=True, env=environment)
    assert (process.returncode, process.stdout) == (0, "started\n"), process.stderr


def test_inference_is_thread_safe():
    process = subprocess.run(
        [sys.executable, "-c", THREAD_POOL_SCRIPT], cwd=REPOSITORY_ROOT, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr


@pytest.mark.skipif(sys.platform != "linux", reason="requires Linux's fork start method")
def test_model_works_in_forked_data_loader():
    process = subprocess.run(
        [sys.executable, "-c", FORK_SCRIPT], cwd=REPOSITORY_ROOT, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr


def find_imports(path):
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield node.module


def test_declared_dependencies_match_imports():
    modules = {name.split(".")[0] for path in SOURCE_FILES for name in find_imports(path)}
    # Triton is a dependency of torch on the platforms that support it.
    modules -= {*sys.stdlib_module_names, "jcas_torch", "triton"}
    distributions = packages_distributions()
    project = tomllib.loads((REPOSITORY_ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    extras = project["optional-dependencies"]
    runtime_extras = extras.keys() - {"dev", "benchmarks"}
    assert Requirement(extras["dev"][0]).extras == runtime_extras
    declared = [*project["dependencies"], *(line for name in runtime_extras for line in extras[name])]
    assert {canonicalize_name(distributions[module][0]) for module in modules} == {
        Requirement(line).name for line in declared
    } - {"pyside6-essentials"}  # qtpy imports it.


def test_imports_are_acyclic_and_follow_layer_order():
    paths = [path for path in SOURCE_FILES if path.stem != "__init__"]
    graph = {
        ".".join(path.relative_to(REPOSITORY_ROOT).with_suffix("").parts): {
            module_name for module_name in find_imports(path) if "jcas_torch." in module_name
        }
        for path in paths
    }
    TopologicalSorter(graph).prepare()
    layer_index = {
        name: LAYER_ORDER.split().index(name.split(".")[1]) for name in set(graph).union(*graph.values())
    }
    assert not [
        (name, dependency)
        for name in graph
        for dependency in graph[name]
        if layer_index[dependency] > layer_index[name]
    ]


def find_private_names(path):
    """Yield the private names that `path` imports, reads from another object, or overrides in `Module`."""
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            dotted = [getattr(node, "module", ""), *(alias.name for alias in node.names)]
            names = ".".join(dotted).split(".")
        elif isinstance(node, ast.Attribute):
            is_self_attribute = ast.unparse(node.value) in ("self", "cls") and not hasattr(
                EMPTY_TORCH_MODULE, node.attr
            )
            names = [] if is_self_attribute else [node.attr]
        else:
            names = (
                [node.name]
                if isinstance(node, ast.FunctionDef) and hasattr(EMPTY_TORCH_MODULE, node.name)
                else []
            )
        yield from (name for name in names if re.match(r"_[^_]", name))


def test_no_third_party_private_api_is_used():
    uses = {(path.name, name) for path in SOURCE_FILES for name in find_private_names(path)}
    # These begin with an underscore, but the standard library documents them.
    public = {"_replace", "_asdict", "_exit"}
    defined_names = {
        node.name
        for path in SOURCE_FILES
        for node in ast.walk(ast.parse(path.read_bytes()))
        if isinstance(node, ast.FunctionDef)
    }
    allowed = public | {name for name in defined_names if not hasattr(EMPTY_TORCH_MODULE, name)}
    # No public hook notifies a module that its parent is being cast.
    assert {(file, name) for file, name in uses if name not in allowed} == {("precision.py", "_apply")}
