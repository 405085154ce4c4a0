"""Helpers that run the commands in-process, with a patched `sys.argv` and captured output."""

import csv
import io
import json
import sys
from contextlib import redirect_stderr, redirect_stdout
from typing import NamedTuple
from unittest.mock import patch

from jcas_torch.cli import check as check_command
from jcas_torch.cli import paint as paint_command
from jcas_torch.cli.infer import command as infer_command
from jcas_torch.cli.train import command as train_command
from tests.scenes import get_small_unary_settings


class CommandResult(NamedTuple):
    status: int
    out: str
    err: str


def run_command(command, *arguments):
    modules = {"train": train_command, "infer": infer_command, "paint": paint_command, "check": check_command}
    status, main = 0, modules[command].main
    with (
        patch.object(sys, "argv", [f"{command}.py", *map(str, arguments)]),
        redirect_stdout(io.StringIO()) as stdout,
        redirect_stderr(io.StringIO()) as stderr,
    ):
        try:
            main()
        except SystemExit as system_exit:
            status = system_exit.code
            if isinstance(status, str):
                print(status, file=sys.stderr)
                status = 1
    return CommandResult(status, stdout.getvalue(), stderr.getvalue())


def make_small_model_arguments(model="hybrid"):
    """Return the overrides that make the preset `model` small and run it on the CPU."""
    return [*_flatten_overrides("model.unary", get_small_unary_settings(model)), "device=cpu"]


def _flatten_overrides(key, value):
    if not isinstance(value, dict):
        return [f"{key}={value}"]
    return [
        argument
        for name, nested_value in value.items()
        for argument in _flatten_overrides(f"{key}.{name}", nested_value)
    ]


def make_train_arguments(root, output_directory, *extra_arguments, model="hybrid"):
    return [
        "dataset=folder",
        f"dataset.root={root}",
        f"output={output_directory}",
        f"model={model}",
        *make_small_model_arguments(model),
        *extra_arguments,
    ]


def run_train_command(root, output_directory, *extra_arguments, model="hybrid"):
    return run_command("train", *make_train_arguments(root, output_directory, *extra_arguments, model=model))


def run_infer_command(run_directory, source, output_directory, *extra_arguments):
    """Run infer.py on `source` with the model in `run_directory`, the output directory of a training run."""
    checkpoint = run_directory / "model.safetensors"
    return run_command(
        "infer",
        f"checkpoint={checkpoint}",
        f"input={source}",
        f"output={output_directory}",
        "device=cpu",
        *extra_arguments,
    )


def assert_success(result):
    """Assert that `result` has exit status 0, and return its standard output."""
    assert result.status == 0, result.err
    return result.out


def assert_input_error(result):
    """Assert that `result` has exit status 1 and a single `error:` line, and return that line."""
    assert result.status == 1, result
    assert result.err.startswith("error: "), result
    assert result.err.count("\n") == 1, result
    return result.err


def read_json(path):
    return json.loads(path.read_bytes())


def read_summary(output_directory):
    return list(csv.DictReader(io.StringIO((output_directory / "summary.csv").read_text("utf-8-sig"))))


def read_file_tree(directory):
    """Return the bytes of every file under `directory`, including hidden files, by relative path."""
    return {
        path.relative_to(directory).as_posix(): path.read_bytes()
        for path in directory.rglob("*")
        if path.is_file()
    }
