"""Steps with prompts: their padding, their graphs, and what the plan sets aside for those."""

import gc
import itertools
import weakref

import attrs
import pytest
import torch

import core
from core.checkpoint.random import random_weights
from core.cuda.capture import capture
from core.engine.capture import capture_sizes
from core.engine.engine import Engine
from core.engine.network import Network
from core.engine.prefill import EagerPrefill, PiecewiseGraphs
from core.planning.graphs import prefill_sizes
from core.tuning.tactics import bucket_of
from support import SHARED, described_gpu, needs_shared, relative_error
from support.models import FOUR_B, random_tokens, stepwise_logits, write_config
from support.replay import without_cuda

CPU = torch.device("cpu")


def ragged_logits(llm):
    """With steps of 100 tokens, these are full, padded, mixed and without logits."""
    logits = []
    for length in (2, 13, 45, 110):
        prompts = [random_tokens(length + more, more) for more in range(4)]
        logits += stepwise_logits(llm, prompts, length)
    return torch.cat(logits)


@pytest.fixture
def plan(tmp_path):
    folder = write_config(tmp_path, FOUR_B)
    return lambda **keywords: core.select_backends(folder, device=described_gpu(), **keywords)


@pytest.mark.parametrize("most", [1, 2, 13, 128, 160, 2048, 8192])
def test_padding_adds_less_than_a_tile_and_keeps_the_bucket(plan, most):
    sizes = prefill_sizes(plan(max_step_tokens=most).model)
    assert sizes[-1] == min(most, 2048)
    for before, size in itertools.pairwise(sizes):
        assert 0 < size - before <= 128
        assert bucket_of(before + 1) == bucket_of(size)


@pytest.mark.parametrize("family", ["qwen3_5_text", "llama"])
@pytest.mark.parametrize("sizes", [(16, 64, 100), (32, 80)], ids=["all", "not the largest"])
def test_padding_changes_only_rounding_and_graphs_nothing(tiny, family, sizes):
    with core.LLM(tiny(family)[0], device="cpu", max_step_tokens=100) as llm:
        runner = llm._loop.engine._runner
        plain = ragged_logits(llm)
        runner._prefill = EagerPrefill(runner._network, sizes)
        padded = ragged_logits(llm)
        with without_cuda(), torch.inference_mode():
            runner._prefill = PiecewiseGraphs(runner._network, sizes, CPU)
        if sizes[-1] == 100:
            runner._prefill._network = None
        replayed = ragged_logits(llm)
    assert relative_error(padded, plain) < 1e-5
    assert torch.equal(replayed, padded)


@pytest.mark.parametrize("family", ["llama", "qwen3_moe", "gemma3_text"])
def test_only_rows_that_get_logits_go_through_the_last_block(tiny, family):
    folder, reference = tiny(family)
    prompts, rows = [random_tokens(45), random_tokens(7, 1)], []
    with core.LLM(folder, device="cpu", max_step_tokens=16) as llm:
        network = llm._loop.engine._runner._network
        (block,) = network._last_blocks
        network._last_blocks = [lambda x, *rest: rows.append(len(x)) or block(x, *rest)]
        replies = llm.generate(prompts, 1, logprobs=1)
    assert sum(rows) == len(prompts)
    for prompt, reply in zip(prompts, replies, strict=True):
        expected = reference(torch.tensor([prompt])).logits[0, -1].log_softmax(0)
        (token,) = reply.token_ids
        assert reply.logprobs[0][token] == pytest.approx(expected.max().item(), abs=1e-4)


def test_padded_rows_keep_nothing_of_an_earlier_step(hybrid):
    with core.LLM(hybrid, device="cpu") as llm, torch.inference_mode():
        runner = llm._loop.engine._runner
        with without_cuda():
            runner._prefill = PiecewiseGraphs(runner._network, (16,), CPU)
        llm.generate([random_tokens(16)], 1)
        llm.generate([random_tokens(5)], 1)
        assert len(runner._prefill._graphs[16].hidden[5:].unique(dim=0)) == 1


@pytest.mark.parametrize("call", [1, 2, 3, 4])  # each kind of step is rehearsed, then recorded
@pytest.mark.parametrize("fault", [torch.OutOfMemoryError, KeyboardInterrupt])
def test_a_failed_capture_frees_the_weights_while_the_error_is_held(
    hybrid, monkeypatch, fault, call
):
    selection = core.select_backends(hybrid, device="cpu", max_step_tokens=2)
    memory = attrs.evolve(selection.memory, graph_sizes=(1,), prefill_graph_bytes=1)
    passes, run, source, weights = itertools.count(1), Network.run, random_weights(CPU), []

    def read(parameter):
        weights.append(weakref.ref(tensor := source(parameter)))
        return tensor

    def fail_in_a_block(*_):
        raise fault

    def failing(network, tokens, mix):
        return run(network, tokens, fail_in_a_block if next(passes) == call else mix)

    monkeypatch.setattr(Network, "run", failing)
    with without_cuda(), pytest.raises((core.ArchfitError, KeyboardInterrupt)) as held:
        Engine(attrs.evolve(selection, memory=memory), selection.model, read)
    assert "in fail_in_a_block" in (held.value.__cause__ or held.value).__notes__[0]
    assert len(weights) > 10
    assert [weight for weight in weights if weight() is not None] == []


def test_a_stream_is_captured_on_again_only_when_its_graphs_have_gone():
    def record(size, capture):
        with capture() as graph:
            return graph

    gc.collect()
    with without_cuda() as streams:
        graphs = capture_sizes([1, 2], str, record, CPU)
        for size in (1, 2):
            del graphs[size]
            capture_sizes([1], str, record, CPU)
    assert streams[0] is streams[2] is not streams[1]


def test_a_failed_load_leaves_the_callers_own_error_alone(hybrid):
    selection = core.select_backends(hybrid, device="cpu")
    try:
        raise LookupError
    except LookupError as own:
        with pytest.raises(core.ArchfitError, match="failed to start"):
            Engine(selection, selection.model, {}.pop)
        kept = own
    assert kept.__traceback__ is not None


@pytest.mark.parametrize("was_on", [True, False])
def test_the_garbage_collector_rests_during_a_capture_even_one_that_fails(was_on):
    def fail():
        with capture(pool=None):
            raise KeyError(gc.isenabled())

    (gc.enable if was_on else gc.disable)()
    try:
        with without_cuda(), pytest.raises(KeyError, match="False"):
            fail()
        assert gc.isenabled() == was_on
    finally:
        gc.enable()


def test_the_graphs_take_at_most_half_of_what_is_left(plan):
    roomy = plan()
    needed, cost = roomy.memory.needed_bytes, roomy.memory.prefill_graph_bytes
    assert roomy.memory.planned_bytes == needed + cost + roomy.memory.spare_kv_bytes
    assert "graphs for prefill" in str(roomy)
    for left, taken in ((0, 0), (2 * cost - 1, 0), (2 * cost, cost)):
        selection = plan(memory_limit=needed + left, max_batch=32)
        assert selection.to_dict()["memory"]["prefill_graph_bytes"] == taken
        assert ("graphs for prefill" in str(selection)) == bool(taken)
        assert selection.memory.planned_bytes <= needed + left


def test_eager_and_offloaded_models_get_none(plan, tiny):
    assert not plan(cuda_graphs=False).memory.prefill_graph_bytes
    resident, offloaded = (
        core.select_backends(tiny("qwen3_moe")[0], device=described_gpu(), moe_backend=where)
        for where in ("fused", "offload")
    )
    assert offloaded.cuda_graphs
    assert resident.memory.prefill_graph_bytes > offloaded.memory.prefill_graph_bytes == 0


def require_replay_to_equal_eager(folder, **keywords):
    def run(cuda_graphs):
        with core.LLM(folder, cuda_graphs=cuda_graphs, **keywords) as llm:
            assert isinstance(llm._loop.engine._runner._prefill, PiecewiseGraphs) == cuda_graphs
            logits = [ragged_logits(llm)]
            for rows in (n - less for n in prefill_sizes(llm.selection.model) for less in (0, 1)):
                count = -(-rows // 120)
                prompts = [random_tokens(rows // count, seed) for seed in range(count)]
                logits += stepwise_logits(llm, prompts, rows // count)
            return torch.cat(logits)

    assert torch.equal(run(True), run(False))


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["qwen3_5_text", "qwen3_5_moe_text", "llama"])
def test_every_size_replays_as_eager_bit_for_bit(tiny, family):
    require_replay_to_equal_eager(tiny(family)[0])


@needs_shared
@pytest.mark.gpu
@pytest.mark.parametrize("name", ["qwen3_moe-awq-autoawq", "qwen3_moe-nvfp4-compressed-tensors"])
def test_quantized_layers_replay_as_eager_too(name):
    require_replay_to_equal_eager(SHARED / "checkpoints" / name, tuning="off")


@pytest.mark.gpu
def test_closing_one_engine_leaves_anothers_graphs_whole(hybrid):
    tokens = random_tokens(200)
    with core.LLM(hybrid) as llm:
        expected = llm.logits(tokens)
        core.LLM(hybrid).close()
        assert torch.equal(llm.logits(tokens), expected)


@pytest.mark.gpu
def test_the_graphs_memory_is_within_the_plan(tmp_path):
    write_config(tmp_path, FOUR_B | {"vocab_size": 1024, "num_hidden_layers": 8})
    selection = core.select_backends(tmp_path, max_batch=1)
    model, where = selection.model, selection.device.torch_device
    with torch.inference_mode():
        network = Network(selection, model, random_weights(where))
        before = torch.cuda.memory_reserved()
        graphs = PiecewiseGraphs(network, prefill_sizes(model), where)
    assert len(graphs._graphs[2048].pieces) == 8
    assert 64 * 2**20 < torch.cuda.memory_reserved() - before < selection.memory.prefill_graph_bytes
