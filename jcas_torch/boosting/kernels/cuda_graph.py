"""CUDA graph capture. A boosting round has hundreds of small kernels, so launch overhead dominates."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

TensorFunction = Callable[..., Sequence[Tensor]]


class CudaGraphFunction:
    """Captures a function of GPU tensors as a CUDA graph, and replays it in one launch.

    The graph is captured again when the input shapes change. `function` must not modify its arguments, read a
    value from the device, or copy data from the host.
    """

    def __init__(self, function: TensorFunction) -> None:
        self.function = function
        self.inputs: Sequence[Tensor] = ()

    def __call__(self, *inputs: Tensor) -> Sequence[Tensor]:
        if [tensor.shape for tensor in inputs] != [tensor.shape for tensor in self.inputs]:
            self.inputs = [tensor.clone() for tensor in inputs]
            self.replay, self.outputs = _capture_graph(self.function, self.inputs)
        for static_input, new_input in zip(self.inputs, inputs, strict=True):
            static_input.copy_(new_input)
        self.replay()
        return [tensor.clone() for tensor in self.outputs]


def _capture_graph(
    function: TensorFunction, inputs: Sequence[Tensor]
) -> tuple[Callable[[], None], Sequence[Tensor]]:
    """Capture `function` on `inputs`, and return a replay callable and the output tensors that it writes."""
    with torch.cuda.device_of(inputs[0]):
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        # A warm-up run compiles the kernels and initialises cuBLAS, neither of which can be captured.
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            function(*inputs)
        with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            outputs = function(*inputs)
    return graph.replay, outputs
