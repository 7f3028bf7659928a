"""Streamed pieces, the whole text and the tokenizer's own decoding agree."""

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import core
from support.models import write_checkpoint
from support.tokenizers import byte_fallback, byte_level, ours, write_files

BROKEN = "\ufffd"
CODECS = {"byte level": lambda: byte_level(["<s>"]), "byte fallback": byte_fallback}
FRAGMENTS = ["a", " b", " ", "\n", "猫", " 猫", "😀", "é", "<s>", BROKEN]
TEXTS = st.lists(st.sampled_from(FRAGMENTS), min_size=1, max_size=8).map("".join)
IDS = st.lists(st.integers(0, 400), max_size=3)  # bad bytes among them, and ids with no token

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=300)


@pytest.fixture(scope="module", params=CODECS)
def pair(request, tmp_path_factory):
    codec = CODECS[request.param]()
    return ours(write_files(tmp_path_factory.mktemp("tokenizer"), codec)), codec


def texts(tokenizer, prompt, reply):
    """Streamed, and at once."""
    stream = tokenizer.detokenizer(prompt)
    pieces = [stream.add([token], last=False) for token in reply] + [stream.add([], last=True)]
    return "".join(pieces), tokenizer.detokenizer(prompt).add(reply, last=True)


def ids_of(codec, text):
    """As they would follow other text."""
    return codec.encode(f"~{text}").ids[len(codec.encode("~").ids) :]


def added_by(codec, prompt, reply):
    """A bad byte can spoil the prompt's last characters too, which are no part of the reply."""
    before, after = codec.decode(prompt), codec.decode(prompt + reply)
    return after.removeprefix(before) if after.startswith(before) else codec.decode(reply)


@seeded
@given(prompt=TEXTS, reply=TEXTS, noise=IDS, place=st.integers(0, 30), cut=st.integers(0, 3))
@example(prompt="Hi 😀\n", reply="猫 ok", noise=[], place=0, cut=0)
@example(prompt="a<s><s><s><s>", reply=" b", noise=[], place=0, cut=0)
def test_any_reply_after_any_text(pair, prompt, reply, noise, place, cut):
    tokenizer, codec = pair
    prompt = codec.encode(prompt + "." * prompt.endswith(BROKEN)).ids
    reply = ids_of(codec, reply)
    reply = reply[:place] + noise + reply[place : len(reply) - cut]
    assert texts(tokenizer, prompt, reply) == (added_by(codec, prompt, reply),) * 2


@seeded
@given(text=TEXTS.filter(lambda text: BROKEN not in text), cut=st.integers(1, 30))
def test_a_character_that_the_prompt_only_begins_belongs_to_the_reply(pair, text, cut):
    tokenizer, codec = pair
    ids = codec.encode(text).ids
    whole = codec.decode(ids)
    heads = (codec.decode(ids[:end]).removesuffix(BROKEN) for end in range(cut + 1))
    shown = max(filter(whole.startswith, heads), key=len)
    assert texts(tokenizer, ids[:cut], ids[cut:]) == (whole.removeprefix(shown),) * 2


def test_text_is_held_no_longer_than_its_bytes(pair):
    tokenizer, codec = pair
    stream, shown = tokenizer.detokenizer(codec.encode("a").ids), ""
    for fragment in ("猫x", " b", "😀\nc"):
        shown += "".join(stream.add([i], last=False) for i in ids_of(codec, fragment))
        assert shown.endswith(fragment)


@pytest.mark.parametrize("kind", CODECS)
def test_generate_and_stream_on_a_random_model(tmp_path, kind):
    write_checkpoint("llama", tmp_path, vocab_size=400)
    write_files(tmp_path, codec := CODECS[kind]())
    with core.LLM(tmp_path, device="cpu") as llm:
        for seed, prompt in enumerate(["Hi 😀\n", "猫猫", "a b"] * 3):
            (whole,) = llm.generate(prompt, 12, temperature=1, seed=seed)
            streamed = "".join(p.text for p in llm.stream(prompt, 12, temperature=1, seed=seed))
            expected = added_by(codec, codec.encode(prompt).ids, whole.token_ids)
            assert whole.text == streamed == expected
