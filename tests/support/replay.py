"""CUDA graphs for the CPU: torch's operations are noted, and run again on the same tensors."""

import contextlib
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class Graph(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        result = operation(*arguments, **keywords or {})
        self.calls.append((operation, arguments, keywords or {}, result))
        return result

    def capture_begin(self, pool, capture_error_mode):
        self.__enter__()

    def capture_end(self):
        self.__exit__(None, None, None)

    def replay(self):
        for operation, arguments, keywords, result in self.calls:
            again = operation(*arguments, **keywords)
            for old, new in zip(tree_leaves(result), tree_leaves(again), strict=True):
                if torch.is_tensor(old) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)


@contextlib.contextmanager
def without_cuda(graph=Graph):
    """The engine captures such graphs meanwhile. Gives the streams that it has switched to."""
    streams = []

    def switch(stream):
        streams.append(stream)
        return contextlib.nullcontext()

    idle = dict.fromkeys(("graph_pool_handle", "synchronize"), mock.DEFAULT)
    with (
        mock.patch.multiple(torch.cuda, CUDAGraph=graph, stream=switch, **idle),
        mock.patch("core.engine.capture.new_stream", side_effect=lambda device: object()),
    ):
        yield streams
