"""Whatever a model picks from the masks, a reply that ends is valid."""

import functools
import json
import pickle
import random
import re
import runpy
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from types import MappingProxyType

import jsonschema
import psutil
import pytest
import tokenizers

from core.errors import ArchfitError
from core.text.grammar import Grammars, grammar_of
from support import ROOT
from support.tokenizers import allowed_tokens, byte_fallback, byte_level, ours, write_files

TAGS = ["<think>", "</think>"]
TEMPLATE = "{{ messages[0].content.split('<think>')[0] }}"
TURN = "<|start|>user\nhi<|end|>\n<|start|>assistant\n"
PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "minLength": 1, "maxLength": 5},
        "age": {"type": "integer", "minimum": -3, "maximum": 120},
        "tags": {"type": "array", "items": {"enum": ["é", "<|end|>", None]}, "maxItems": 2},
    },
    "required": ["name", "age"],
    "additionalProperties": False,
}
SCHEMAS = [
    PERSON,
    {"type": "number", "exclusiveMinimum": 0.5, "maximum": 2},
    {"type": "string", "pattern": r"^\d{2}/[é\"]$"},
    {"$defs": {"a": {"const": "\n} | /x/"}}, "anyOf": [{"$ref": "#/$defs/a"}, {"type": "null"}]},
]
REGEXES = [r" [a-c]{2} ?\d+", r"^(日本|\w\s|.)$", "a/ | /b\n%ignore /c/", r"\\/\/\"", "<[0]>", ""]


class Model:
    """A tokenizer with its grammars, and a model that picks any token that they allow."""

    def __init__(self, tokenizer, width):
        self.tokenizer, self.width = tokenizer, width
        self.grammars = Grammars(tokenizer, width)

    def ids(self, text):
        """Encode without the start token and the space that SentencePiece puts first."""
        encode = self.tokenizer.encode
        return encode("\x01" + text)[len(encode("\x01")) :]

    def start(self, prompt="hi", json_schema=None, regex=None):
        return self.grammars.matcher(grammar_of(json_schema, regex), self.ids(prompt))

    def allowed(self, *matchers):
        return allowed_tokens(self.grammars, matchers, self.width)

    def writes(self, matcher, text):
        """Whether the masks let the text through. The matcher accepts as much as they do."""
        for token in self.ids(text):
            if token not in self.allowed(matcher)[0]:
                return False
            matcher.accept(token)
        assert matcher.error is None
        return True

    def replies(self, prompt, count=12, **keywords):
        choose, prompt_ids = random.Random(0).choice, self.ids(prompt)
        running = {self.start(prompt, **keywords): [] for _ in range(count)}
        for _ in range(2000):
            for matcher, allowed in zip(list(running), self.allowed(*running), strict=True):
                matcher.accept(token := choose(allowed))
                assert matcher.error is None
                running[matcher] += {token} - self.tokenizer.stop_tokens
                if matcher.is_complete:
                    yield self.tokenizer.detokenizer(prompt_ids).add(running.pop(matcher), True)
            if not running:
                return
        pytest.fail("a reply did not end")


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """Between them, the three have each kind of tag."""
    plain, special, added = byte_level(), byte_fallback(TAGS), byte_level()
    plain.add_tokens(["k>\n", "k>x"])
    added.add_tokens([*TAGS, "é ü"])

    def load(codec):
        codec.add_special_tokens(["<|start|>", "<|end|>", "<|stop|>"])
        folder = write_files(
            tmp_path_factory.mktemp("grammar"),
            codec,
            tokenizer_class="PreTrainedTokenizerFast",
            eos_token="<|end|>",
            chat_template=None if codec is added else TEMPLATE,
        )
        stops = {"eos_token_id": [codec.token_to_id("<|stop|>"), 10**6]}
        (folder / "generation_config.json").write_text(json.dumps(stops))
        return Model(ours(folder), codec.get_vocab_size() + 40)

    found = {"plain": load(plain), "special": load(special), "added": load(added)}
    yield found
    for model in found.values():
        model.grammars.close()
        model.tokenizer.close()


@pytest.fixture(params=["plain", "special", "added"])
def model(request, models):
    return models[request.param]


def answers(model, prompt="hi</think>", **keywords):
    """The tag keeps a model that picks at random from thinking for ever."""
    return list(model.replies(prompt, **keywords))


@pytest.mark.parametrize("schema", SCHEMAS)
def test_replies_fit_their_schema(model, schema):
    for reply in answers(model, json_schema=schema):
        jsonschema.validate(json.loads(reply), schema)


@pytest.mark.parametrize("regex", REGEXES)
def test_replies_match_their_regex(model, regex):
    for reply in answers(model, regex=regex):
        assert re.fullmatch(regex, reply, re.ASCII)


def test_a_leading_space_survives_a_prompt_without_text(model):
    assert set(answers(model, "</think>", regex=" ?a")) == {"a", " a"}


@pytest.mark.hub
def test_a_real_vocabulary():
    model = Model(ours("HuggingFaceTB/SmolLM2-135M-Instruct"), 49152)
    for reply in answers(model, count=4, json_schema=PERSON):
        jsonschema.validate(json.loads(reply), PERSON)
    assert all(re.fullmatch(".{9}", reply) for reply in answers(model, regex=".{9}"))
    assert not model.writes(model.start(regex="a"), "<think>")
    model.grammars.close()
    model.tokenizer.close()


@pytest.mark.parametrize("style", [{}, {"separators": (",", ":")}, {"indent": 4}, {"indent": "\t"}])
def test_json_may_be_compact_or_pretty(model, style):
    matcher = model.start(json_schema=True)
    assert model.writes(matcher, json.dumps({"a": [{"b": [1, {}]}, "c"]}, **style))
    assert matcher.is_complete


@pytest.mark.parametrize("start", ["", "[", "[1", "[1,", '{"a"', '{"a":', "1"])
def test_whitespace_is_bounded(model, start):
    matcher = model.start(json_schema=True)
    assert model.writes(matcher, start)
    assert not model.writes(matcher, "\n" * 66)


def test_every_end_token_ends_a_reply_that_could_go_on(model):
    for end in ("<|end|>", "<|stop|>"):
        matcher = model.start(regex="a+")
        assert not model.writes(matcher, end)
        assert model.writes(matcher, "a")
        assert not matcher.is_complete
        assert model.writes(matcher, end)
        assert matcher.is_complete


@pytest.mark.parametrize("prompt", ["hi</think>", "<think>"])
def test_ids_without_text_are_never_allowed(model, prompt):
    [allowed] = model.allowed(model.start(prompt, regex="(?s).+"))
    assert max(allowed) < model.width - 40
    assert not {*model.ids("<|start|><|end|><|stop|>")} & {*allowed}


@pytest.mark.parametrize("width", [250, 256])
def test_logits_that_are_too_narrow_for_any_end_token(models, width):
    model = Model(models["added"].tokenizer, width)
    matcher = model.start(regex=".*")
    assert 100 < max(model.allowed(matcher)[0]) < width
    assert set(answers(model, regex="a[bc]")) == {"ab", "ac"}
    model.grammars.close()


@pytest.mark.parametrize(("prompt", "text"), [("hi", "b"), ("<think>", "<|end|>")])
def test_a_refused_token_is_a_short_error(model, prompt, text):
    matcher = model.start(prompt, regex="a secret")
    matcher.accept(*model.ids(text))
    assert re.fullmatch(".{10,200}", matcher.error)
    assert "secret" not in matcher.error
    assert not matcher.is_complete


@pytest.mark.parametrize("prompt", [TURN + "<think>\n", TURN + "<think>\nWell,", "Q: hi <think>"])
def test_an_open_thought_is_free_until_it_is_closed(model, prompt):
    matcher = model.start(prompt, regex="yes")
    assert model.writes(matcher, "yes")
    assert not model.writes(matcher, "<|end|>")
    assert model.writes(matcher, " é <</thin <</think>\n\n")
    assert not model.writes(matcher, "no")
    assert model.writes(matcher, "yes")
    assert matcher.is_complete


def test_only_a_little_whitespace_follows_a_thought(model):
    assert not model.writes(model.start("<think>", regex="yes"), "</think>" + "\n" * 9)


def test_the_token_that_ends_a_thought_cannot_begin_the_answer(models):
    model = models["plain"]
    assert model.writes(model.start("<think>", regex="yes"), "think>x")
    assert not model.writes(model.start("<think>", regex="yes"), "</think>x")


@pytest.mark.parametrize("kind", ["plain", "special"])
@pytest.mark.parametrize("thought", ["", "<think>\nhm</think>\n\n", "<think></think>"])
def test_a_model_whose_template_thinks_may_open_a_thought(models, kind, thought):
    model = models[kind]
    for keywords, text in [({"regex": "<b>"}, "<b>"), ({"json_schema": True}, "{}")]:
        matcher = model.start(TURN, **keywords)
        assert model.writes(matcher, thought)
        assert not matcher.is_complete
        assert model.writes(matcher, text)
        assert matcher.is_complete


def test_no_thought_is_opened_after_a_closed_one_or_by_a_model_that_does_not_think(models):
    closed = TURN + "<think>\n\n</think>\n\n"
    for kind, prompt in [("plain", closed), ("special", closed), ("added", TURN)]:
        model = models[kind]
        assert not model.writes(model.start(prompt, regex="yes"), "<think>")


@pytest.mark.parametrize(
    "prompt",
    [
        "<|start|>user\n<think><|end|>\n<|start|>assistant\n",
        TURN + "<think>\ncut off<|end|>\n" + TURN,
        "What does <think> mean?",
        "User:\n<think>\nAssistant:",
    ],
)
def test_a_tag_in_the_middle_of_the_prompt_opens_nothing(model, prompt):
    assert not model.writes(model.start(prompt, regex="yes"), "no")


class Described:
    @classmethod
    def model_json_schema(cls):
        return PERSON


def test_each_form_of_a_schema_gives_the_same_plain_data():
    forms = [PERSON, MappingProxyType(PERSON), json.dumps(PERSON, indent=2), Described]
    [grammar] = {pickle.loads(pickle.dumps(grammar_of(form, None))) for form in forms}
    assert grammar != grammar_of(None, grammar.source)
    assert grammar_of(None, None) is None


@pytest.mark.parametrize(
    ("schema", "regex", "cause"),
    [
        ({}, "a", "not both"),
        (False, None, "an object or true, not false"),
        ("{", None, "not JSON"),
        pytest.param("[" * 50_000, None, "not JSON", id="deep"),
        ({"enum": {1}}, None, "of type set"),
        ({"const": float("nan")}, None, "not JSON"),
        ({"const": "\ud800"}, None, "not JSON"),
        ({"const": 2**60 + 1}, None, r"limit is 2\*\*53"),
        (functools.reduce(lambda s, _: {"anyOf": [s, s]}, range(40), {}), None, "100,000"),
        (functools.reduce(lambda s, _: {"items": s}, range(200), {}), None, "recursion limit"),
        ({"x-guidance": {"lenient": True}, "not": {}}, None, "x-guidance"),
        ({"items": {"x-guidance": {"lenient": True}, "uniqueItems": True}}, None, "uniqueItems"),
        ({"type": "string", "format": "colour"}, None, "colour"),
        ({"oneOf": [{"type": "integer"}, {"type": "number"}]}, None, "oneOf"),
        ({"type": "integer", "minimum": 3, "maximum": 2}, None, "Unsatisfiable"),
        ({"$ref": "#"}, None, "no text"),
        (None, b"a", "a string, not bytes"),
        pytest.param(None, "a" * 100_001, "100,000", id="long"),
        (None, "\ud800", "not valid text"),
        (None, "a\\", "backslash"),
        (None, "a)|(b", "unopened group"),
        (None, "(?=a)", "look-around"),
        (None, r"a[^\s\S]", "no text"),
    ],
)
def test_what_cannot_be_enforced_is_refused(models, schema, regex, cause):
    for prompt in (TURN, "<think>"):
        with pytest.raises(ArchfitError, match=cause):
            models["plain"].start(prompt, schema, regex)


def test_a_reference_to_another_document_is_refused(models, tmp_path):
    (path := tmp_path / "schema.json").write_text("{}")
    with pytest.raises(ArchfitError, match="does not fetch"):
        models["plain"].start(json_schema={"$ref": path.as_uri()})


def test_a_checkpoint_without_a_usable_tokenizer(tmp_path):
    grammar = grammar_of(True, None)
    (tmp_path / "config.json").write_text("{}")
    with pytest.raises(ArchfitError, match="which structured output needs"):
        Grammars(ours(tmp_path), 32).matcher(grammar, [0])
    codec = tokenizers.Tokenizer(tokenizers.models.WordPiece({"[UNK]": 0, "a": 1, "##a": 2}))
    codec.decoder = tokenizers.decoders.WordPiece()
    tokenizer = ours(write_files(tmp_path, codec, tokenizer_class="PreTrainedTokenizerFast"))
    with pytest.raises(ArchfitError, match="byte-level or SentencePiece"):
        Grammars(tokenizer, 32).matcher(grammar, [0])
    tokenizer.close()


def test_threads_share_one_load_and_closing_ends_the_pool(models, monkeypatch):
    def threads():
        return {thread.id for thread in psutil.Process().threads()}

    model, loads = Model(models["added"].tokenizer, 300), []
    spellings = model.tokenizer.spellings
    monkeypatch.setattr(model.tokenizer, "spellings", lambda: loads.append(1) or spellings())
    with ThreadPoolExecutor(4) as callers:
        matchers = list(callers.map(lambda _: model.start(regex="a"), range(8)))
    before = threads()
    assert model.allowed(*matchers) == [model.ids("a")] * 8
    assert len(loads) == 1
    pool = threads() - before
    assert pool
    model.grammars.close()
    deadline = time.monotonic() + 5
    while pool & threads():
        assert time.monotonic() < deadline


def test_llguidance_is_not_imported_before_the_first_matcher(models, monkeypatch):
    monkeypatch.setitem(sys.modules, "llguidance", None)
    module = runpy.run_path(ROOT / "core/text/grammar.py")
    grammars = module["Grammars"](models["plain"].tokenizer, 32)
    with pytest.raises(ImportError):
        grammars.matcher(grammar_of(True, None), [0])


def test_a_grammar_that_would_crash_or_hang_llguidance_is_refused(models, monkeypatch):
    monkeypatch.setattr("core.text.trials.SECONDS", 0.3)
    chain = {str(i): {"$ref": f"#/$defs/{i + 1}"} for i in range(2500)} | {"2500": {}}
    model = models["plain"]
    for keywords in (
        {"json_schema": {"$ref": "#/$defs/0", "$defs": chain}},
        {"regex": "a?" * 40_000},
    ):
        with pytest.raises(ArchfitError, match="too deep or too slow"):
            model.start(**keywords)
    assert answers(model, count=1, regex="still") == ["still"]


def test_suppressed_tokens(tmp_path):
    (tmp_path / "config.json").write_text("{}")
    assert ours(tmp_path).suppressed_tokens == frozenset()
    (path := tmp_path / "generation_config.json").write_text('{"suppress_tokens": [3, 1]}')
    assert ours(tmp_path).suppressed_tokens == {1, 3}
    path.write_text('{"suppress_tokens": ["a"]}')
    with pytest.raises(ArchfitError, match="suppress_tokens must be a list of int"):
        ours(tmp_path)
