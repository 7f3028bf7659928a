"""Where kernels are tried: on the GPU if there is one, and else in Triton's interpreter."""

import attrs
import torch

import core
from support import described_gpu

ON_GPU = torch.cuda.is_available()
WHERE = torch.device("cuda", 0) if ON_GPU else torch.device("cpu")
DEVICE = (
    core.select_backends(requests=[]).device
    if ON_GPU
    else described_gpu((8, 0), shared_memory=101_376, multiprocessors=4)
)
# The interpreter cannot multiply bfloat16. It can do float32, which is the sharpest test.
DTYPES = [torch.bfloat16, torch.float16] if ON_GPU else [torch.float32]
HALF = torch.bfloat16 if ON_GPU else torch.float16
TOLERANCE = {torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 1.2e-2}


def randn(*shape, dtype, scale=1.0):
    return (torch.randn(*shape, device=WHERE) * scale).to(dtype)


def widen(value):
    """A float32 copy of a tensor, a request or a record of tensors."""
    if isinstance(value, torch.Tensor):
        return value.to(torch.float32, copy=True) if value.is_floating_point() else value
    if isinstance(value, torch.dtype):
        return torch.float32
    if attrs.has(type(value)):
        fields = attrs.asdict(value, recurse=False)
        return attrs.evolve(value, **{name: widen(field) for name, field in fields.items()})
    return value


def reference(request, weights=None):
    device = DEVICE if ON_GPU else "cpu"
    selection = core.select_backends(requests=[request], device=device, force="reference")
    return selection.build(request, weights)
