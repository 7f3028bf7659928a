"""The load operation by itself: any transfer, any failure, and what it holds afterwards."""

import contextlib
import itertools
import os
import random
import threading
import weakref

import attrs
import psutil
import pytest
import torch

import core
from archfit_direct_load import load as load_module
from archfit_direct_load.jobs import make_jobs
from core import ArchfitError, testing
from core.cuda.pinned import Pinned
from core.device import PROFILES
from core.ops import LoadRequest, Transfer
from core.ops.load import ReferenceLoad
from support.page_cache import cached_share, evict_or_skip
from support.rig import WHERE

from .load_rig import BACKEND, direct_load

FLOATS = [torch.float32, torch.bfloat16, torch.float16]
KINDS = [(stored, wanted) for stored in FLOATS for wanted in FLOATS] + [
    (dtype, dtype) for dtype in (torch.uint8, torch.int32, torch.float8_e4m3fn)
]
SIZE = 1 << 20


@pytest.fixture
def files(tmp_path):
    """Two of random bytes, which at any offset are finite in every float type."""
    paths = [tmp_path / "first", tmp_path / "second"]
    for path in paths:
        path.write_bytes(torch.randint(0x47, (SIZE,), dtype=torch.uint8).numpy().data)
    return paths


def whole(file, count=SIZE):
    into = torch.zeros(count, dtype=torch.uint8, device=WHERE)
    return Transfer(file=file, offset=0, dtype=torch.uint8, into=into)


def contents(transfer):
    return transfer.into.cpu().numpy().tobytes()


@pytest.mark.parametrize("case", testing.cases(BACKEND), ids=str)
def test_the_kit(case):
    case.run()


@pytest.mark.parametrize("profile", PROFILES)
def test_it_is_chosen_on_every_card(profile):
    request = LoadRequest(dtype="float16")
    selection = core.select_backends(requests=[request], device=profile)
    assert selection.choices[request].winner.name == BACKEND


def random_transfers(seed, files):
    """Parts of one tensor, some with a hole between them, and that tensor."""
    rng = random.Random(seed)
    stored, wanted = rng.choice(KINDS)
    tensor = torch.zeros(SIZE, dtype=torch.uint8, device=WHERE).view(wanted)
    transfers, start = [], 0
    for _ in range(rng.randint(1, 12)):
        if wanted in FLOATS and rng.random() < 0.2:
            stored = rng.choice(FLOATS)
        rows, columns = rng.randint(0, 9), int(2000 ** rng.random())
        pitch = rng.choice([None, None, columns, columns + 3, columns + 20_000])
        into = tensor[start : start + rows * columns].view(rows, columns)
        file, offset = rng.choice(files), rng.randrange(999)
        transfers.append(Transfer(file=file, offset=offset, dtype=stored, into=into, pitch=pitch))
        start += rows * columns + rng.choice([0, 0, 0, 5])
    return transfers, tensor.view(torch.uint8)


@pytest.mark.parametrize("capacity", [256, 4096, 1 << 17])
def test_any_transfers_give_the_references_bits(files, capacity, monkeypatch):
    monkeypatch.setattr(load_module, "BUFFER_BYTES", capacity)
    with direct_load() as load, torch.inference_mode():
        started = [random_transfers(seed, files) for seed in range(40)]
        waits = [load.start(transfers) for transfers, _ in started]
        for seed in reversed(range(40)):
            transfers, expected = random_transfers(seed, files)
            ReferenceLoad().start(transfers)()
            waits[seed]()
            assert torch.equal(started[seed][1], expected), seed


def test_small_neighbours_share_a_copy_unless_they_are_tensors_of_their_own(files):
    memory = bytearray(1000)
    bank = torch.frombuffer(memory, dtype=torch.uint8).split(10)
    apart = [torch.frombuffer(memory, dtype=torch.uint8, count=10, offset=at) for at in (0, 10)]
    for views, sizes in [(bank, [256, 256, 256, 232]), (apart, [10, 10])]:
        transfers = [attrs.evolve(whole(files[0]), into=view) for view in views]
        assert [len(job.into) for job in make_jobs(transfers, 256)] == sizes


def test_short_reads_are_continued(files, monkeypatch):
    preadv = os.preadv
    monkeypatch.setattr(os, "preadv", lambda file, into, at: preadv(file, [into[0][:999]], at))
    with direct_load() as load:
        load.start([transfer := whole(files[0])])()
    assert contents(transfer) == files[0].read_bytes()


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("first", "ends in the middle of a tensor"),
        ("gone", "cannot be read: No such file"),
        ("folder", "cannot be read: Is a directory"),
    ],
)
@pytest.mark.parametrize("loader", [direct_load, lambda: contextlib.closing(ReferenceLoad())])
def test_a_file_that_cannot_be_read_is_named_and_spoils_nothing(files, loader, name, cause):
    (files[0].parent / "folder").mkdir()
    with loader() as load:
        for _ in range(30):  # more than there are buffers
            with pytest.raises(ArchfitError, match=f"{name} {cause}"):
                load.start([whole(files[0].with_name(name), SIZE + 1)])()
        load.start([transfer := whole(files[1])])()
    assert contents(transfer) == files[1].read_bytes()


def test_closing_gives_up_threads_files_buffers_and_tensors(files, monkeypatch):
    def pin(*arguments):
        pins.append(weakref.ref(memory := Pinned(*arguments)))
        return memory

    pins = []
    monkeypatch.setattr("archfit_direct_load.ring.Pinned", pin)
    monkeypatch.setattr(load_module, "BUFFER_BYTES", 1024)
    for _ in range(2):
        with direct_load() as load:
            transfer = whole(files[0])
            storage = weakref.ref(transfer.into.untyped_storage())
            with pytest.raises(ArchfitError) as kept:
                load.start([attrs.evolve(transfer, offset=SIZE)])()
            load.start([transfer])
            del transfer
        assert (storage(), pins.pop()(), pins) == (None, None, []), kept
        assert not [t for t in threading.enumerate() if t.name.startswith("direct_load")]
        assert str(files[0]) not in [file.path for file in psutil.Process().open_files()]


@pytest.mark.parametrize(
    ("fault", "starts", "raised"),
    [(KeyboardInterrupt, True, KeyboardInterrupt), (RuntimeError, False, ArchfitError)],
)
def test_a_fault_in_a_threads_start_leaves_none_running(files, monkeypatch, fault, starts, raised):
    def start(thread):
        is_third = thread.name == "direct_load" and next(count) == 3
        if starts or not is_third:
            real_start(thread)
        if is_third:
            raise fault

    count, real_start = itertools.count(1), threading.Thread.start
    monkeypatch.setattr(threading.Thread, "start", start)
    monkeypatch.setattr(load_module, "BUFFER_BYTES", 1024)
    with pytest.raises(raised), direct_load() as load:
        load.start([whole(files[0])])
    assert not [t for t in threading.enumerate() if t.name == "direct_load"]


def test_only_unified_memory_loses_the_page_cache_and_does_so_as_it_goes(tmp_path):
    size, path = 32 * SIZE, tmp_path / "weights"
    path.write_bytes(bytes(size))
    evict_or_skip(path)
    with direct_load(unified_memory=False) as load:
        load.start([whole(path, size)])()
    assert cached_share(path) == 1
    with direct_load(unified_memory=True) as load:
        load.start([whole(path, size // 2)])()
        assert cached_share(path) == pytest.approx(0.5, abs=0.07)
    assert cached_share(path) == 0


def test_unified_memory_loses_the_page_cache_of_a_file_that_was_just_written(files):
    evict_or_skip(files[0])
    files[0].write_bytes(files[0].read_bytes() * 32)
    with direct_load(unified_memory=True) as load:
        load.start([whole(files[0])])()
    assert cached_share(files[0]) == 0


@pytest.mark.gpu
def test_copies_keep_the_order_of_the_callers_stream(files):
    with direct_load() as load, torch.cuda.stream(torch.cuda.Stream()):
        load.start([whole(files[1])])()  # pinning waits for the device
        transfer = whole(files[0])
        torch.cuda._sleep(200_000_000)
        transfer.into.fill_(255)
        load.start([transfer])()
        assert contents(transfer) == files[0].read_bytes()
