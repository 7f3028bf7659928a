"""Declares the sampler that finds the top-k and top-p cutoffs with histograms."""

from collections.abc import Iterator

from archfit_sampling import sizes
from core import Backend, Device, Priority, hookimpl
from core.ops import SamplingRequest

ARCHFIT_API = 1


@hookimpl
def sampling_backends() -> list[Backend]:
    return [
        Backend(
            name="radix",
            build=f"{__name__}.sampler:RadixSampler",
            priority=Priority.TUNED,
            targets=["sm_70"],
            tested_on=["sm_90"],
            capturable=True,
            dtypes=["float32", "float16", "bfloat16"],
            max_rows=sizes.MAX_ROWS,
            requires=["nvrtc>=12.0"],
            limits=_limits,
            workspace=sizes.workspace,
        )
    ]


def _limits(request: SamplingRequest, device: Device) -> Iterator[str]:
    if request.vocabulary > sizes.MAX_VOCABULARY:
        yield f"samples among at most {sizes.MAX_VOCABULARY} tokens, not {request.vocabulary}"
