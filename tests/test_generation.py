"""The keywords that shape a reply, through a whole LLM."""

import json
import math
import re

import jsonschema
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

import core
from core.engine.sampling_params import SamplingParams
from core.text.detokenizer import Detokenizer
from core.text.stop_strings import ReplyText
from support.loop import assert_all_returned
from support.models import random_tokens, write_checkpoint
from support.tokenizers import byte_fallback, byte_level, write_files

PROMPT = random_tokens(21)
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
END = "<|end|>"


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    """Its folder and its transformers model. The logits are wider than the tokenizer."""
    folder = tmp_path_factory.mktemp("bytes")
    model = write_checkpoint("llama", folder, vocab_size=272)
    return write_files(folder, byte_level([END]), eos_token=END), model


@pytest.fixture(scope="module", params=DEVICES)
def llm(request, checkpoint):
    keywords = {"device": request.param, "dtype": "float32", "max_step_tokens": 8}
    with core.LLM(checkpoint[0], **keywords) as llm:
        llm._loop.engine.runs_ahead = True
        yield llm


def test_penalties_and_logprobs_equal_a_plain_computation(llm, checkpoint):
    keywords = {"repetition_penalty": 0.7, "presence_penalty": -0.9, "frequency_penalty": 0.35}
    keywords |= {"logit_bias": {5: 2.0, PROMPT[0]: -math.inf}, "ignore_eos": True}
    (reply,) = llm.generate(PROMPT, 40, logprobs=3, prompt_logprobs=2, **keywords)
    tokens = PROMPT + reply.token_ids
    logits = checkpoint[1](torch.tensor([tokens])).logits[0].double()
    assert len(set(reply.token_ids)) < 30  # so that the counts matter
    assert reply.prompt_logprobs[0] is None
    for position, found in enumerate([*reply.prompt_logprobs[1:], *reply.logprobs], start=1):
        scores, is_reply = logits[position - 1].clone(), position >= len(PROMPT)
        logprobs = scores.log_softmax(0)
        listed = [*logprobs.topk(2 + is_reply).indices.tolist(), tokens[position]]
        assert list(found) == list(dict.fromkeys(listed))
        assert found == pytest.approx({token: logprobs[token].item() for token in listed}, abs=1e-4)
        for token, bias in keywords["logit_bias"].items():
            scores[token] += bias
        for token in set(tokens[:position]):
            count = tokens[len(PROMPT) : position].count(token)
            scores[token] *= 1 / 0.7 if scores[token] > 0 else 0.7
            scores[token] -= 0.35 * count - 0.9 * (count > 0)
        assert not is_reply or scores.argmax() == tokens[position]
    assert position == len(tokens) - 1

    pieces = list(llm.stream(PROMPT, 40, logprobs=3, prompt_logprobs=2, **keywords))
    assert [each for piece in pieces for each in piece.logprobs] == reply.logprobs
    assert [piece.prompt_logprobs for piece in pieces] == [reply.prompt_logprobs] + [None] * 39


def test_prompts_are_scored_once_however_often_they_are_preempted(checkpoint):
    keywords = {"device": "cpu", "max_batch": 4, "max_context": 48, "max_step_tokens": 5}
    needed = core.select_backends(checkpoint[0], **keywords).memory.needed_bytes
    prompts = [random_tokens(length, length) for length in (15, 14, 1, 16)]
    with core.LLM(checkpoint[0], memory_limit=needed, **keywords) as llm:
        replies = llm.generate(prompts, 20, prompt_logprobs=0, ignore_eos=True)
        assert llm.stats()["preemptions"]
        for prompt, reply in zip(prompts, replies, strict=True):
            rows = zip(llm.logits(prompt).log_softmax(1), prompt[1:], strict=False)
            expected = [pytest.approx({token: row[token].item()}, abs=1e-4) for row, token in rows]
            assert reply.prompt_logprobs == [None, *expected]
            assert reply.logprobs is None


def test_a_seed_repeats_and_nothing_else_does(llm):
    runs = [
        tuple(llm.generate([[1]], 20, temperature=1, seed=seed)[0].token_ids)
        for seed in (1, 1, 2, 2**80 + 3, None, None)
    ]
    assert runs[0] == runs[1]
    assert len(set(runs)) == 5


def test_extreme_temperatures_are_greedy_and_uniform(llm):
    assert llm.generate(PROMPT, 8, temperature=1e-30) == llm.generate(PROMPT, 8)
    only = dict.fromkeys(range(2, 272), -math.inf) | {0: 50.0}
    (reply,) = llm.generate(PROMPT, 40, temperature=1e300, top_k=10**30, logit_bias=only, seed=0)
    assert set(reply.token_ids) == {0, 1}


def test_stop_strings_cut_the_text_and_streams_agree(llm):
    keywords = {"temperature": 2.0, "seed": 1, "regex": "[abé]{60}"}
    (whole,) = llm.generate(PROMPT, 200, **keywords)
    for stops in (whole.text[20:24], [whole.text[30:38], "never", whole.text[33:38]], "éx"):
        starts = [whole.text.find(stop) for stop in ([stops] if isinstance(stops, str) else stops)]
        expected = whole.text[: min((start for start in starts if start >= 0), default=None)]
        (reply,) = llm.generate(PROMPT, 200, stop=stops, **keywords)
        assert (reply.text, reply.finish_reason) == (expected, "stop")
        assert reply.token_ids == whole.token_ids[: len(reply.token_ids)]
        assert (reply.token_ids == whole.token_ids) == (stops == "éx")
        assert (
            "".join(piece.text for piece in llm.stream(PROMPT, 200, stop=stops, **keywords))
            == expected
        )


WORDS = st.text("abc", min_size=1, max_size=4)


@settings(derandomize=True, deadline=None)
@given(st.lists(WORDS, min_size=1, max_size=8), st.lists(WORDS, max_size=3))
def test_a_stream_holds_back_only_what_may_become_a_stop_string(tokens, stops):
    text, shown = ReplyText(Detokenizer(dict(enumerate(tokens)), "".join, []), stops), ""
    for index in range(len(tokens)):
        shown += text.add([index], last=(is_last := index == len(tokens) - 1))
        so_far = "".join(tokens[: index + 1])
        match = re.search("|".join(stops) or "$^", so_far)
        assert bool(text.stop_string) == bool(match)
        if match:
            assert shown == so_far[: match.start()]
            return
        partial = [len(s[:n]) for s in stops for n in range(len(s)) if so_far.endswith(s[:n])]
        assert shown == so_far[: len(so_far) - (0 if is_last else max(partial, default=0))]


@pytest.mark.parametrize("stop", ["\n", "\n中", "中"])
def test_a_stop_string_ends_a_run_of_byte_tokens_at_once(stop):
    """Llama 2 and Mistral spell a line break with a byte token."""
    codec, whole = byte_fallback(), "\n中文"
    ids = [codec.token_to_id(f"<0x{byte:02X}>") for byte in whole.encode()]
    tokens = {i: token for token, i in codec.get_vocab().items()}
    text, pieces = ReplyText(Detokenizer(tokens, codec.decoder.decode, []), [stop]), []
    while not text.stop_string:
        pieces.append(text.add([ids[len(pieces)]], last=False))
    before = whole.partition(stop)[0]
    assert ("".join(pieces), len(pieces)) == (before, len((before + stop).encode()))


def test_a_decoder_that_fails_fails_only_the_reply_with_stop_strings(llm, monkeypatch):
    def fail(self):
        raise core.ArchfitError("the tokenizer failed")

    monkeypatch.setattr(Detokenizer, "peek", fail)
    bystander, job = (
        llm.submit(PROMPT, 30, ignore_eos=True),
        llm.submit(PROMPT, regex="aa", stop="b"),
    )
    with pytest.raises(core.ArchfitError, match="the prompt failed: the tokenizer failed"):
        job.result()
    assert len(bystander.result().token_ids) == 30


def test_a_stop_token_is_in_the_ids_and_not_in_the_text(llm):
    keywords = {"temperature": 1.0, "seed": 0, "regex": "[a-h]{30}", "ignore_eos": True}
    (whole,) = llm.generate(PROMPT, 30, **keywords)
    end = whole.token_ids.index(whole.token_ids[9])
    (reply,) = llm.generate(PROMPT, 30, stop_token_ids=[whole.token_ids[9]], **keywords)
    assert (reply.text, reply.token_ids) == (whole.text[:end], whole.token_ids[: end + 1])
    assert reply.finish_reason == "stop"


def test_suppressed_tokens_are_never_generated(editable):
    with core.LLM(editable, device="cpu") as llm:
        (plain,), logits = llm.generate(PROMPT, 20), llm.logits(PROMPT)
    banned = sorted(set(plain.token_ids))
    (editable / "generation_config.json").write_text(
        json.dumps({"suppress_tokens": [*banned, 999]})
    )
    with core.LLM(editable, device="cpu") as llm:
        for keywords in ({}, {"temperature": 1.0}, {"logit_bias": {banned[0]: 100}}):
            assert not set(llm.generate(PROMPT, 20, **keywords)[0].token_ids) & set(banned)
        assert torch.equal(llm.logits(PROMPT), logits)


def test_constrained_and_free_rows_share_a_batch(llm):
    schema = {"type": "array", "items": {"enum": ["é", 17, None]}, "minItems": 2, "maxItems": 4}
    kinds = [{"json_schema": schema}, {}, {"regex": r"\d{3}-[A-F]+"}] * 2

    def submit(seed):
        return llm.submit(PROMPT[seed:], 120, temperature=1.0, seed=seed, **kinds[seed])

    replies = [job.result() for job in list(map(submit, range(6)))]
    assert replies == [submit(seed).result() for seed in range(6)]
    for reply in replies[0::3]:
        jsonschema.validate(json.loads(reply.text), schema)
    for reply in replies[2::3]:
        assert re.fullmatch(kinds[2]["regex"], reply.text)
        assert reply.finish_reason == "stop"


def test_a_row_that_may_take_no_token_fails_alone(llm):
    (letter,) = llm.tokenize("a")
    doomed = llm.submit(PROMPT, regex="a", logit_bias={letter: -math.inf})
    assert llm.submit(PROMPT, regex="a").result().text == "a"
    with pytest.raises(core.ArchfitError, match="allow no token"):
        doomed.result()


@pytest.mark.parametrize("device", DEVICES)
def test_an_overflow_fails_its_own_request_and_names_the_cause(editable, device):
    """Token 7 alone has a value in one dimension, which the first MLP takes past 65,504."""
    file = editable / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    embedding, layer = tensors["model.embed_tokens.weight"], "model.layers.0"
    embedding[:, 0], embedding[7, 0] = 0, 10
    tensors[f"{layer}.self_attn.o_proj.weight"][0] = 0
    tensors[f"{layer}.post_attention_layernorm.weight"][0] = 1
    for name in ("gate_proj", "up_proj"):
        tensors[f"{layer}.mlp.{name}.weight"][:, 0] = 1000
    save_file(tensors, file)
    calm = {"logit_bias": {7: -math.inf}}
    with core.LLM(editable, device=device, dtype="float16") as llm:
        llm._loop.engine.runs_ahead = True
        jobs = [
            llm.submit([1, 2], 9, **calm),
            llm.submit([1, 7], 9, temperature=1.0, top_p=0.5),
            llm.submit([7, 1], 9, prompt_logprobs=1),
            llm.submit([1, 2], 9, logit_bias={7: 100}),
        ]
        for job in jobs[1:]:
            with pytest.raises(core.ArchfitError, match=r"float16 logits are not finite.*65,504"):
                job.result()
        assert next(iter(jobs[3])).token_ids == [7]
        assert jobs[0].result().finish_reason == "length"
        with pytest.raises(core.ArchfitError, match=r"^prompt 1 failed"):
            llm.generate([[1], [7]], 9, **calm)
        assert_all_returned(llm)
        assert llm.generate([1, 2], 9, **calm)[0].finish_reason == "length"
    with core.LLM(editable, device=device, dtype="float32") as llm:
        assert llm.generate([1, 7], 9)[0].finish_reason == "length"


def test_tokenize_gives_the_ids_that_generate_uses(llm):
    assert llm.generate(llm.tokenize("<|im é"), 4) == llm.generate("<|im é", 4)
    assert len(llm.tokenize("<|im é")) == 5


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"min_p": 1.5}, "min_p must be from 0 to 1"),
        ({"repetition_penalty": 0}, "repetition_penalty must be"),
        ({"presence_penalty": math.nan}, "presence_penalty must be"),
        ({"frequency_penalty": "1"}, "frequency_penalty must be"),
        ({"temperature": 10**400}, "temperature must be"),
        ({"logit_bias": [1]}, "logit_bias must map"),
        ({"logit_bias": {"5": 1}}, "a token id in logit_bias"),
        ({"logit_bias": {5: math.inf}}, r"logit_bias\[5\] must be"),
        ({"logit_bias": {272: 1}}, "out of range"),
        ({"stop": ["a", ""]}, "not empty"),
        ({"stop": [5]}, "stop takes strings"),
        ({"stop_token_ids": [-1]}, "a stop token id"),
        ({"stop_token_ids": 272}, "out of range"),
        ({"logprobs": True}, "logprobs must be a whole number"),
        ({"prompt_logprobs": 21}, "prompt_logprobs must be at most 20"),
        ({"stop": list(map(str, range(257)))}, "at most 256 strings"),
        ({"stop": "a" * 1001}, "of 1000 characters"),
        ({"top_k": []}, "top_k must be a whole number"),
        ({"json_schema": {"type": "thing"}}, "json_schema cannot be used"),
        ({"regex": "("}, "regex cannot be used"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_keyword_is_refused_at_the_call(llm, keywords, message):
    before = llm.stats()["prompt_tokens"]
    for call in (llm.generate, llm.stream, llm.submit):
        with pytest.raises(core.ArchfitError, match=message):
            call(PROMPT, **keywords)
    assert llm.stats()["prompt_tokens"] == before


def test_an_unknown_keyword_is_named_with_the_known_ones(llm):
    with pytest.raises(TypeError, match="keyword 'max_tokens'; the keywords are max_new_tokens, "):
        llm.generate(PROMPT, max_tokens=3)


def test_logprobs_cannot_exceed_a_small_vocabulary():
    with pytest.raises(core.ArchfitError, match="the vocabulary has 8"):
        SamplingParams(logprobs=9).require_within(8)


@pytest.mark.parametrize("keywords", [{"stop": "a"}, {"regex": "a"}], ids=str)
def test_keywords_about_text_need_a_tokenizer(hybrid, keywords):
    with core.LLM(hybrid, device="cpu") as llm, pytest.raises(core.ArchfitError, match="tokenizer"):
        llm.generate(PROMPT, **keywords)
