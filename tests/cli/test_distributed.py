"""Both commands on two gloo processes, over the loopback interface."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

from jcas_torch import Segmenter
from tests.cli.commands import (
    assert_success,
    make_train_arguments,
    read_file_tree,
    read_json,
    read_summary,
    run_infer_command,
    run_train_command,
)
from tests.cli.ranks import TIMEOUT_SECONDS, run_ranks
from tests.data.builders import save_image
from tests.scenes import make_scene, write_dataset

REPOSITORY_ROOT = Path(__file__).parents[2]

RANK_CRASH_SCRIPT = """
import os
from jcas_torch.cli.train.command import main
from jcas_torch.boosting import booster

if os.environ["RANK"] == "1":
    booster.find_best_split = lambda *_, **__: os._exit(9)
main()
"""
"""Runs train.py so that rank 1 exits with status 9 in its first boosting round."""


def run_torchrun(script, *arguments):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = [*launcher, "--nproc-per-node=2", REPOSITORY_ROOT / script, *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT_SECONDS)


def train_on_ranks(*arguments):
    """Run train.py on two ranks, assert that both succeed, and return their standard output."""
    results = run_ranks(REPOSITORY_ROOT / "train.py", *arguments)
    assert [result.returncode for result in results] == [0, 0], [result.stderr[-2000:] for result in results]
    return "".join(result.stdout for result in results)


def test_distributed_exact_search_matches_single_process(tmp_path):
    dataset_root = write_dataset(tmp_path / "data", train=7, val=2)
    unary_overrides = "booster.search=exact", "styles.counts=[2]", "styles.kinds=[appearance]"
    settings = [f"model.unary.{override}" for override in unary_overrides]
    assert_success(run_train_command(dataset_root, tmp_path / "one", *settings))
    stdout = train_on_ranks(*make_train_arguments(dataset_root, tmp_path / "two", *settings))
    assert stdout.count("Wrote the model") == 1
    assert read_file_tree(tmp_path / "two").keys() == read_file_tree(tmp_path / "one").keys()

    single_process, distributed = (
        Segmenter.load(tmp_path / name / "model.safetensors").unary.boosting.models[0].booster
        for name in ("one", "two")
    )
    assert len(single_process.features) == 32
    assert len(single_process.features.unique(dim=0)) > 16
    for name in "features", "thresholds", "styles":
        assert torch.equal(getattr(single_process, name), getattr(distributed, name)), name
    torch.testing.assert_close(
        (single_process.base, single_process.rise), (distributed.base, distributed.rise), atol=1e-4, rtol=1e-3
    )
    single_process, distributed = (
        read_json(tmp_path / name / "metrics.json")["test"] for name in ("one", "two")
    )
    assert distributed["unary"]["miou"] == pytest.approx(single_process["unary"]["miou"], abs=0.1)
    assert distributed["full"]["miou"] > single_process["full"]["miou"] - 3


@pytest.mark.parametrize(
    ("model", "learner", "image_count"), [("hybrid", "subgradient", 1), ("jcas", "cutting_plane", 3)]
)
def test_training_succeeds_when_rank_has_few_or_no_images(tmp_path, model, learner, image_count):
    dataset_root = write_dataset(tmp_path / "data", train=image_count, test=1)
    extra_arguments = ["model.unary.booster.samples=300", "model.unary.mirror=0"] if model == "hybrid" else []
    train_on_ranks(
        *make_train_arguments(
            dataset_root, tmp_path / "run", f"learner={learner}", *extra_arguments, model=model
        ),
    )
    assert read_json(tmp_path / "run/metrics.json")["test"]["full"]["accuracy"] > 70


def test_inference_writes_each_image_once(run_directory, tmp_path):
    for seed in range(71):
        save_image(make_scene(seed)[0], tmp_path / f"photos/{seed}.png")
    (tmp_path / "photos/3.png").write_bytes(b"damaged")
    single_process_output, distributed_output = tmp_path / "one", tmp_path / "two"
    assert run_infer_command(run_directory, tmp_path / "photos", single_process_output).status == 1
    arguments = (
        f"checkpoint={run_directory / 'model.safetensors'}",
        f"input={tmp_path / 'photos'}",
        "device=cpu",
    )
    result = run_torchrun("infer.py", *arguments, f"output={distributed_output}")
    assert result.returncode
    assert result.stderr.count("3.png") == 1
    assert "1 of 71 images failed" in result.stderr
    assert result.stdout.count("Wrote 70 of 71") == 1
    assert read_file_tree(distributed_output / "masks") == read_file_tree(single_process_output / "masks")
    assert len(read_summary(distributed_output)) == len(read_summary(single_process_output))
    rank0_checksums, rank1_checksums = (
        {line for line in manifest_path.read_text().splitlines() if line and not line.startswith("{")}
        for manifest_path in sorted(distributed_output.glob(".jcas-manifest*"))
    )
    assert (len(rank0_checksums), len(rank1_checksums)) == (37, 34)
    assert rank0_checksums.isdisjoint(rank1_checksums)
    # A later single-process run reads the manifests of both ranks.
    assert (
        "Kept the masks of 70"
        in run_infer_command(run_directory, tmp_path / "photos", distributed_output).out
    )


def test_rank_crash_terminates_job_with_error(dataset_directory, output_directory, tmp_path):
    """torchrun would terminate the surviving rank. On another host it could not."""
    (script := tmp_path / "script.py").write_text(RANK_CRASH_SCRIPT)
    surviving_rank, crashing_rank = run_ranks(
        script, *make_train_arguments(dataset_directory, output_directory)
    )
    assert (surviving_rank.returncode, crashing_rank.returncode) == (1, 9)
    assert "error: lost another process of the job" in surviving_rank.stderr
    assert "Traceback" not in surviving_rank.stderr
    assert not (output_directory / "model.safetensors").exists()
