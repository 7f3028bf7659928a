"""What is held on the host and on the device, and for how long."""

import gc
import threading
import weakref

import pytest
import torch
from torch.profiler import ProfilerActivity

from archfit_moe_offload import banks as banks_module
from archfit_moe_offload import sizes
from core import ArchfitError
from core.cuda import pinned
from core.ops import PlacementRequest
from support.rig import WHERE, here

from .offload_rig import call, placement, random_banks, random_ids, reporter

driver = pinned.driver
MiB = 2**20


@pytest.fixture(autouse=True)
def without_the_collector():
    """So that a reference cycle shows as a leak."""
    gc.collect()
    gc.disable()
    yield
    gc.enable()


@pytest.fixture
def pins(monkeypatch):
    """The address and the size of everything that gets pinned."""
    made = []

    def pin(nbytes, where, purpose):
        memory = pinned.Pinned(nbytes, where, purpose)
        made.append((memory.bytes.data_ptr(), memory.bytes.nbytes))
        return memory

    monkeypatch.setattr(banks_module, "Pinned", pin)
    return made


def is_pinned(address):
    return not driver.cuMemHostGetDevicePointer(address, 0)[0]


def slot_ids(banks, x, ids, shares, waves=()):
    return ids


def test_more_than_the_host_has_is_a_clear_error():
    with pytest.raises(ArchfitError, match=r"cannot pin [\d,]+ MiB of host memory"):
        pinned.Pinned(2**62, WHERE, "a layer's experts")


@pytest.mark.gpu
def test_a_bank_with_padded_shares_reaches_the_host_without_a_second_copy():
    bank = torch.randint(256, (64, 4 * MiB + 1), dtype=torch.uint8, device=WHERE)
    with torch.profiler.profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profile:
        host = banks_module.HostBanks((bank,), WHERE)
    assert max(event.cpu_memory_usage for event in profile.events()) < MiB
    assert torch.equal(host._memory.bytes.view(64, -1)[:, : 4 * MiB + 1], bank.cpu())


@pytest.mark.gpu
def test_a_refusal_by_the_driver_is_a_clear_error(monkeypatch):
    refusal = (driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY,)
    monkeypatch.setattr(driver, "cuMemHostRegister", lambda *_: refusal)
    with pytest.raises(ArchfitError, match=r"cannot pin 4 MiB .*CUDA_ERROR_OUT_OF_MEMORY"):
        placement(4)(4).place(reporter(random_banks(4, [MiB])))


@pytest.mark.gpu
def test_the_device_holds_the_slots_from_the_first_call_to_the_last_user(pins):
    experts, slots, size = 9, 12, MiB // 2
    request = PlacementRequest(dtype="float16", experts=experts, top_k=2, max_rows=256)
    ids, workspace = random_ids(256, 2, experts), sizes.workspace(request, here())
    start = torch.cuda.memory_allocated()

    pool, banks = placement(experts)(slots), random_banks(experts, [size] * 2)
    layer, bank = pool.place(reporter(banks, slot_ids, slot_ids)), weakref.ref(banks[0])
    del banks, pool
    assert (layer.banks, bank()) == ((), None)
    assert torch.cuda.memory_allocated() - start < size
    ((address, nbytes),) = pins
    assert nbytes == 2 * experts * size

    call(layer, ids)
    assert 0 <= torch.cuda.memory_allocated() - start - 2 * slots * size <= workspace
    assert is_pinned(address)
    del layer
    assert not is_pinned(address)
    assert torch.cuda.memory_allocated() == start


@pytest.mark.gpu
def test_a_layer_that_is_dropped_is_unpinned_only_after_its_fetch(pins):
    banks, ids = random_banks(4, [MiB]), torch.arange(4, dtype=torch.int32, device=WHERE)[None]
    pool = placement(4)(4)
    layers = [pool.place(reporter(banks))]
    call(layers[0], ids[:, :1])
    torch.cuda._sleep(200_000_000)
    seen = call(layers[0], ids)
    (thread := threading.Thread(target=layers.clear)).start()  # one that has no CUDA context
    thread.join()
    assert not is_pinned(pins[0][0])
    assert torch.equal(seen.slots[0], banks[0])

    others = random_banks(4, [MiB])  # which evict the experts of the layer that is gone
    assert torch.equal(call(pool.place(reporter(others)), ids).slots[0], others[0])


@pytest.mark.gpu
def test_a_layer_that_is_dropped_during_a_capture_does_not_break_it(pins):
    first, second = (placement(4)(4).place(reporter(random_banks(4, [16]))) for _ in range(2))
    count = torch.zeros(1, device=WHERE)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        del first
        count += 1
    graph.replay()
    assert count.item() == 1
    del second
    assert not any(is_pinned(address) for address, _ in pins)
