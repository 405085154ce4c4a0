import subprocess
import sys

import pytest

from jcas_torch.unary.base import Unary
from tests.scenes import make_examples, make_labelled_images


def test_fit_defaults_to_cross_validation(generator):
    class CrossValidatedUnary(Unary):
        def fit_with_cross_validation(self, examples, generator):
            self.examples = examples

    unary, examples = CrossValidatedUnary(), make_examples(make_labelled_images([0]), 3)
    unary.fit(examples, generator)
    assert unary.examples is examples


def test_unary_without_training_method_raises(generator):
    with pytest.raises(NotImplementedError, match="must implement fit"):
        Unary().fit_with_cross_validation(make_examples(make_labelled_images([0]), 3), generator)


def test_registry_imports_no_heavy_library():
    code = "import sys, jcas_torch.unary.registry; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"sklearn", "skimage", "timm", "torchvision", "triton"} & set(modules)
