"""A custom unary, defined by only two classes and a config, supports training, inference and resuming."""

from pathlib import Path
from typing import Literal
from unittest.mock import patch

import pytest

from jcas_torch import Segmenter
from jcas_torch.unary.base import UnarySettings
from tests.cli.commands import (
    assert_input_error,
    assert_success,
    read_file_tree,
    read_json,
    run_command,
    run_infer_command,
)
from tests.scenes import read_image_array
from tests.unary.toy import MeanColourUnary


@pytest.fixture
def toy_trainer(dataset_directory):
    def train_toy_model(output_directory):
        overrides = "dataset=folder", f"dataset.root={dataset_directory}", "model=toy", "device=cpu"
        return run_command("train", "--config-dir", "my_conf", *overrides, f"output={output_directory}")

    Path("my_conf/model").mkdir(parents=True)
    Path("my_conf/model/toy.yaml").write_text("unary: {kind: toy}")
    with patch.dict(UnarySettings.KINDS):

        class ToySettings(UnarySettings):
            kind: Literal["toy"] = "toy"

            def build_unary(self):
                return MeanColourUnary()

        yield train_toy_model


def test_custom_unary_trains_segments_and_requires_registration(
    toy_trainer, dataset_directory, tmp_path, output_directory
):
    assert_success(toy_trainer(tmp_path / "run"))
    assert read_json(tmp_path / "run/metrics.json")["test"]["full"]["miou"] > 90
    assert_success(run_infer_command(tmp_path / "run", dataset_directory / "images", output_directory))
    assert (
        read_image_array(output_directory / "masks/test0.png")
        == read_image_array(dataset_directory / "masks/test0.png")
    ).mean() > 0.95
    del UnarySettings.KINDS["toy"]
    assert "not 'toy'" in assert_input_error(
        run_infer_command(tmp_path / "run", dataset_directory / "images", output_directory)
    )


def test_custom_unary_resumes_after_interrupt(toy_trainer, tmp_path, output_directory):
    assert_success(toy_trainer(tmp_path / "whole"))
    with patch.object(Segmenter, "fit_field", side_effect=KeyboardInterrupt):
        assert toy_trainer(output_directory).status == 130
    with patch.object(MeanColourUnary, "fit", side_effect=AssertionError("fit was repeated")):
        assert "Resuming" in assert_success(toy_trainer(output_directory))
    assert (
        read_file_tree(output_directory)["model.safetensors"]
        == read_file_tree(tmp_path / "whole")["model.safetensors"]
    )
