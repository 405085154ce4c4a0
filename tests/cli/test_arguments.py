"""Command-line parsing: help, invalid arguments, special characters in paths, and sweeps."""

import os
import shutil
import sys

import pytest
import yaml

from jcas_torch import presets
from jcas_torch.cli.config import launch_command
from tests.cli.commands import (
    assert_input_error,
    assert_success,
    make_small_model_arguments,
    run_command,
    run_infer_command,
    run_train_command,
)


@pytest.mark.parametrize(("command", "example"), [("train", "dataset=folder"), ("infer", "input=photos")])
def test_help_starts_with_usage_examples(command, example):
    assert example in "".join(assert_success(run_command(command, "--help")).splitlines()[:5])


@pytest.mark.parametrize("group", ["dataset", "model", "learner", "experiment"])
def test_every_config_composes(group):
    for name in presets.load_config_group(group):
        assert "seed: 0" in assert_success(run_command("train", f"{group}={name}", "--cfg", "job"))


@pytest.mark.parametrize(
    ("command_line", "message"),
    [
        ("train datset=folder", "datset: no such setting"),
        ("train model.unary.boster.rounds=3", "model.unary.boster.rounds: no such setting"),
        ("train model=hybird", "model: expected one of"),
        ("train experiment=graz", "jcas_graz02"),
        ("train my_data", "my_data: expected key=value"),
        ("train seed=1,2", "--multirun"),
        ("train seed=-1", "seed"),
        ("train overwrite=maybe", "overwrite"),
        ("train learner.passes=0", "passes"),
        ("train device=tpu", "device: expected auto"),
        ("train device=cuda:99", "device: "),
        ("train dataset=folder", "set dataset.root"),
        ("train dataset=folder dataset.root=nowhere", "nowhere: no such directory"),
        ("train output=", "output: is empty"),
        ("infer --input photos", "write a setting as input=VALUE"),
        ("train --cfg", "--cfg/-c: expected one argument"),
        ("train --resolve", "requires --cfg job"),
        ("train --config-dir nowhere", "nowhere: no such directory"),
        ("train -m model=hybrid,hybird", "model: expected one of"),
        ("train -m seed=interval(0,1)", "list the values"),
        ("train -m seed=range(0,0)", "nothing to run"),
        ("train hydra.mode=MULTIRUN", "sweep with --multirun"),
        ("infer checkpoint=. input=. dataset.merge=true", "needs masks=DIR"),
        ("infer input=.", "checkpoint: must be given"),
        ("infer checkpoint=nothing input=.", "nothing: no such file"),
        ("infer checkpoint=. input=nowhere", "nowhere: no such file"),
        ("infer checkpoint=. input=. masks=nowhere", "nowhere: no such file"),
        ("infer checkpoint=. input=.", "name the model.safetensors in it"),
        ("infer checkpoint=. input=. overlay=true", "overlay: no such setting"),
    ],
)
def test_invalid_argument_prints_one_line(tmp_path, command_line, message):
    assert message in assert_input_error(run_command(*command_line.split()))
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(
    "name",
    [
        "a b, c",
        "[x] (1) {y}",
        'it\'s "so"',
        "'a'",
        "$HOME ${seed} \\${x}",
        "café=é#1:*",
        "007",
        "true",
        "a\\",
    ],
)
def test_paths_are_taken_literally(run_directory, dataset_directory, tmp_path, name):
    directory = shutil.copytree(run_directory, tmp_path / name)
    shutil.copy(dataset_directory / "images/test0.png", directory)
    assert_success(
        run_command("infer", f"checkpoint={name}/model.safetensors", f"input={name}", f"output={name}")
    )
    assert (directory / "masks/test0.png").exists()


def test_path_accepts_hydra_quotes_and_tilde(run_directory, dataset_directory, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    assert_success(run_infer_command(run_directory, dataset_directory / "images/test0.png", "'~/a, b'"))
    assert (tmp_path / "home/a, b/masks/test0.png").exists()


def test_sweep_creates_one_directory_per_job(dataset_copy, run_directory, tmp_path):
    root = dataset_copy.rename(tmp_path / "my data, é")
    assert_success(
        run_command(
            "train", "-m", "seed=0,1", "dataset=folder", f"dataset.root={root}", *make_small_model_arguments()
        )
    )
    first_model, second_model = (tmp_path / f"runs/folder-hybrid/{job}/model.safetensors" for job in range(2))
    assert (
        (run_directory / "model.safetensors").read_bytes()
        == first_model.read_bytes()
        != second_model.read_bytes()
    )


def test_sweep_runs_and_records_every_combination(tmp_path, monkeypatch):
    argv = ["infer.py", "checkpoint=a,b c", "--multirun", "input=${checkpoint}", "+n=range(2)", "output=o"]
    monkeypatch.setattr(sys, "argv", list(argv))
    environment, jobs = dict(os.environ), []
    launch_command("infer", jobs.append)
    assert [(job["input"], job["n"], job["output"]) for job in jobs] == [
        ("a", 0, "o/0"),
        ("a", 1, "o/1"),
        ("b c", 0, "o/2"),
        ("b c", 1, "o/3"),
    ]
    assert yaml.safe_load((tmp_path / "runs/multirun.yaml").read_bytes())["jobs"] == jobs
    assert sys.argv == argv
    assert dict(os.environ) == environment


def test_config_dir_accepts_special_characters(tmp_path):
    (config_directory := tmp_path / "it's [a], ${b}/experiment").mkdir(parents=True)
    (config_directory / "mine.yaml").write_text("# @package _global_\nseed: 7")
    arguments = "--config-dir", config_directory.parent.name, "experiment=mine", "--cfg", "job", "--resolve"
    config = yaml.safe_load(assert_success(run_command("train", *arguments)))
    assert (config["seed"], config["output"]) == (7, "runs/demo-hybrid")
    assert "hydra" not in config


def test_sweep_output_accepts_interpolation_and_lists(dataset_directory, tmp_path):
    assert_success(run_train_command(dataset_directory, "seed ${seed}", "seed=5", "--multirun"))
    assert_success(
        run_infer_command(tmp_path / "seed 5", dataset_directory / "images/test0.png", "a,b", "--multirun")
    )
    assert all((tmp_path / name / "summary.csv").exists() for name in "ab")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("# @package _global_\nmodel:\n\tmemory: 4", 'mine.yaml", line 3'),
        ("---\n# @package _global_\ndefaults:\n  - override /dataset: folder", "first line must be"),
    ],
)
def test_invalid_user_config_prints_one_line(tmp_path, text, message):
    (tmp_path / "experiment").mkdir()
    (tmp_path / "experiment/mine.yaml").write_text(text)
    assert message in assert_input_error(run_command("train", "--config-dir", tmp_path, "experiment=mine"))
