"""Tokenizers, stop tokens, chat templates and streamed text."""

import json

import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

import core
from core.checkpoint.repository import open_repository
from core.checkpoint.tokenizer import TextStream, Tokenizer
from support.models import FOUR_B, edit_json, write_config, write_tokenizer

PROMPT = [1, 2, 3]


@pytest.fixture(scope="module")
def byte_level(tmp_path_factory):
    """One token per byte, so that most characters take several."""
    folder = write_config(tmp_path_factory.mktemp("bytes"), FOUR_B)
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    codec = tokenizers.Tokenizer(tokenizers.models.BPE({c: i for i, c in enumerate(alphabet)}, []))
    codec.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    codec.decoder = tokenizers.decoders.ByteLevel()
    codec.enable_truncation(3)
    codec.save(str(folder / "tokenizer.json"))
    return Tokenizer(open_repository(folder))


@given(prompt=st.text(min_size=1), reply=st.text(min_size=1))
def test_streamed_pieces_add_up_to_the_text(byte_level, prompt, reply):
    text, tokens = TextStream(byte_level, byte_level.encode(prompt)), byte_level.encode(reply)
    pieces = [text.add([token], last=i == len(tokens)) for i, token in enumerate(tokens, start=1)]
    assert "".join(pieces) == reply


def test_text_keeps_the_space_that_joins_it_to_the_prompt(editable):
    write_tokenizer(editable)
    with core.LLM(editable, device="cpu") as llm:
        (completion,) = llm.generate("w1 w2 w3", 6)
        assert completion == llm.generate([PROMPT], 6)[0]
        assert completion.text == "".join(f" w{token}" for token in completion.token_ids)
        assert "".join(piece.text for piece in llm.stream(PROMPT, 6)) == completion.text


@pytest.mark.parametrize("source", ["config", "generation_config", "tokenizer_config"])
def test_each_source_of_stop_tokens(editable, source):
    write_tokenizer(editable)
    whole = core.LLM(editable, device="cpu").generate([PROMPT], 8)[0].token_ids
    end = whole.index(whole[4]) + 1
    changes = {
        "config": {"eos_token_id": whole[4]},
        "generation_config": {"eos_token_id": [10**6, whole[4]]},
        "tokenizer_config": {"eos_token": {"content": f"▁w{whole[4]}"}},
    }
    edit_json(editable / f"{source}.json", **changes[source])
    with core.LLM(editable, device="cpu") as llm:
        (completion,) = llm.generate([PROMPT], 8)
        assert (completion.token_ids, completion.finish_reason) == (whole[:end], "stop")
        assert completion.text.split() == [f"w{token}" for token in whole[: end - 1]]
        assert list(llm.stream(PROMPT, 8))[-1] == core.Completion("", [whole[4]], "stop")
        assert llm.generate([PROMPT], 8, ignore_eos=True)[0].token_ids == whole


@pytest.mark.parametrize("file", ["chat_template.jinja", "tokenizer_config.json"])
def test_messages_go_through_the_chat_template(editable, file):
    write_tokenizer(editable)
    template = "w1 {{ messages[0].content }}{% if add_generation_prompt %} w3{% endif %}"
    content = template if file.endswith("jinja") else json.dumps({"chat_template": template})
    (editable / file).write_text(content)
    with core.LLM(editable, device="cpu") as llm:
        chat = [{"role": "user", "content": "w2"}]
        assert llm.generate([chat], 4) == llm.generate(chat, 4) == llm.generate([PROMPT], 4)
        with pytest.raises(core.ArchfitError, match="a role and a content"):
            llm.generate([[{"text": "w2"}]])
