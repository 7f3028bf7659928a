"""Text through a whole `LLM`: its spaces, its stop tokens and its template."""

import pytest

import core
from support.models import edit_json, write_tokenizer

PROMPT = [1, 2, 3]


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
    if file.endswith("jinja"):
        (editable / file).write_text(template)
    else:
        edit_json(editable / file, chat_template=template)
    with core.LLM(editable, device="cpu") as llm:
        chat = [{"role": "user", "content": "w2"}]
        assert llm.generate([chat], 4) == llm.generate(chat, 4) == llm.generate([PROMPT], 4)
        with pytest.raises(core.ArchfitError, match="a role and a content"):
            llm.generate([[{"text": "w2"}]])
