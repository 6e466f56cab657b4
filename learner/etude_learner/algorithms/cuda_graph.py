"""Runs an update as one CUDA graph, since its hundreds of small kernels take longer to launch than to run."""

from collections.abc import Callable

import torch

from etude_learner.data.transitions import TransitionBatch

WARMUP_CALL_COUNT = 3  # before the capture, in which the optimizer and cuBLAS allocate their memory


class CudaGraphUpdate:
    """Wraps `update`, which must not synchronize with the device or copy to it. Every batch must have the same size."""

    def __init__(self, update: Callable[[TransitionBatch], None]) -> None:
        self._update = update
        self._call_count = 0
        self._graph_and_inputs: tuple[torch.cuda.CUDAGraph, TransitionBatch] | None = None

    def __call__(self, batch: TransitionBatch) -> None:
        if not batch.observation.is_cuda:
            return self._update(batch)
        self._call_count += 1
        if self._call_count <= WARMUP_CALL_COUNT:
            stream = torch.cuda.Stream()  # autograd must not tie the parameters to the default stream
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                self._update(batch)
            return torch.cuda.current_stream().wait_stream(stream)
        if self._graph_and_inputs is None:
            graph = torch.cuda.CUDAGraph()
            inputs = TransitionBatch(*(column.clone() for column in batch))
            with torch.cuda.graph(graph):
                self._update(inputs)
            self._graph_and_inputs = graph, inputs
        graph, inputs = self._graph_and_inputs
        torch._foreach_copy_(list(inputs), list(batch))
        return graph.replay()
