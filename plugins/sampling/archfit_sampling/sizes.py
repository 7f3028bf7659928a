"""What the declaration and the launcher both have to know."""

from core import Device
from core.cuda.sizes import divide_up
from core.ops import SamplingRequest

THREADS, CHUNK, BINS = 512, 8192, 1024
"""A block's threads, the tokens that it takes of a row, and the bins of a histogram."""

MAX_ROWS = 65535  # a grid's second axis
MAX_VOCABULARY = 1 << 23  # so that the masses of a row add up within 64 bits


def summary_words(request: SamplingRequest) -> int:
    """The size of row.cuh's `Summary`, in 64-bit words."""
    return divide_up(request.vocabulary, CHUNK) + BINS + 3


def workspace(request: SamplingRequest, device: Device) -> int:
    """Each token has a float32 score, and room for a 64-bit key among the candidates."""
    return request.max_rows * (12 * request.vocabulary + 8 * summary_words(request))
