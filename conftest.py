"""Without a GPU, kernel tests run in Triton's interpreter and those marked `gpu` are skipped."""

import gc
import os
import sys

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

if "PYTEST_XDIST_WORKER" in os.environ:  # the workers share the cores already
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)

# With this peer of the benchmarks installed, transformers would run its kernels, even on a CPU.
sys.modules["fla"] = None

pytest.register_assert_rewrite("support")


def pytest_collection_finish():
    """Closing an engine collects garbage, which would walk all that was imported each time."""
    gc.collect()
    gc.freeze()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture(autouse=True, scope="session")
def own_cache(tmp_path_factory):
    os.environ["ARCHFIT_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def clean_slate():
    torch.manual_seed(0)
    yield
    torch.cuda.empty_cache()  # a few tests take 8 GiB
