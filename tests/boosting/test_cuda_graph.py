"""A boosting round as a CUDA graph: on a GPU if available, and as an FX trace with the same constraints."""

from types import SimpleNamespace

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional as F

from jcas_torch import BoostedClassifier
from jcas_torch.boosting import split
from jcas_torch.boosting.booster import Booster
from jcas_torch.boosting.kernels import cuda_graph
from jcas_torch.boosting.kernels.backend import BIN_COUNT


def compute_histograms(bins, values, group_bounds):
    """Compute histograms without reading values from the device, like the Triton kernel."""
    sample = torch.arange(bins.shape[1])
    in_group = (sample >= group_bounds[:-1, None]) & (sample < group_bounds[1:, None])
    one_hot = bins.transpose(0, 1).flatten(1)[..., None] == torch.arange(BIN_COUNT)
    return torch.einsum("gn,dn,nfb->gdbf", in_group.float(), values, one_hot.float())


def trace_function(function, inputs):
    """Replace `_capture_graph` with tracing, which also forbids value reads and freezes closures."""
    graph = make_fx(lambda *tensors: function(*tensors), tracing_mode="fake")(*inputs)
    assert not [node for node in graph.graph.nodes if node.op == "get_attr"], (
        "a tensor is copied from the host"
    )
    assert not [node for node in graph.graph.nodes if "local_scalar" in str(node.target)], "a value is read"
    outputs = [tensor.clone() for tensor in graph(*inputs)]

    def replay_trace():
        original_inputs = [tensor.clone() for tensor in inputs]
        for output, tensor in zip(outputs, graph(*inputs), strict=True):
            output.copy_(tensor)
        assert all(map(torch.equal, inputs, original_inputs))

    return replay_trace, outputs


def fit_and_score(generator, style_count, loss, device="cpu", **options):
    features, style_indices = torch.randn(300, 20, generator=generator), torch.arange(300) % style_count
    labels = (features[:, :3] + style_indices[:, None] * features[:, 3:6]).argmax(1)
    style_vectors = F.one_hot(style_indices)
    model = BoostedClassifier(rounds=36, features=16, samples=200, loss=loss, **options).to(device)
    return model.fit(features, labels, style_vectors)(features, style_vectors).cpu()


@pytest.mark.parametrize(("style_count", "loss"), [(1, "softmax"), (3, "exponential")])
def test_traced_round_matches_eager_round(generator, monkeypatch, style_count, loss):
    expected, captures = fit_and_score(generator.clone_state(), style_count, loss), []
    make_round_function = Booster._make_round_function
    kernels = SimpleNamespace(compute_histograms=compute_histograms, select_learner=split.select_learner)
    monkeypatch.setattr(split, "_can_stop_search", lambda flags: False)
    monkeypatch.setattr(
        cuda_graph, "_capture_graph", lambda *arguments: captures.append(1) or trace_function(*arguments)
    )
    monkeypatch.setattr(
        Booster,
        "_make_round_function",
        lambda self, _, *other_arguments: cuda_graph.CudaGraphFunction(
            make_round_function(self, kernels, *other_arguments)
        ),
    )
    torch.testing.assert_close(fit_and_score(generator, style_count, loss), expected, atol=1e-3, rtol=1e-3)
    assert len(captures) == 1


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("style_count", [1, 3])
def test_cuda_graph_matches_reference_backend(generator, style_count):
    expected = fit_and_score(generator.clone_state(), style_count, "softmax", "cuda", backend="torch")
    torch.testing.assert_close(
        fit_and_score(generator, style_count, "softmax", "cuda"), expected, atol=1e-2, rtol=1e-2
    )
