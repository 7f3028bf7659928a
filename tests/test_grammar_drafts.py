"""The masks along drafts are those of a matcher that really went there, and none goes there."""

import contextlib
import functools
import random
import string

import llguidance
import pytest

from core.text.grammar import Grammars, grammar_of
from support.markups import GEMMA, GPT_OSS, MISTRAL, TOOLS, WIDTH, loader
from support.templates import needs_templates
from support.tokenizers import allowed_along, allowed_tokens

pytestmark = needs_templates
load = pytest.fixture(scope="module")(loader)

QWEN = "qwen3"
SCHEMA = {
    "properties": {"a": {"type": "array", "items": {"maxLength": 2}}, "b": {"type": "integer"}},
    "required": ["a"],
    "additionalProperties": False,
    "type": "object",
}
KINDS = {
    "schema": lambda model: model.matcher(schema=SCHEMA),
    "regex": lambda model: of_regex(model, r"(ab|<t|é)+\d{2}"),
    "tools": lambda model: model.matcher(TOOLS, "required"),
    "tools or schema": lambda model: model.matcher(TOOLS, schema=SCHEMA),
}


def of_regex(model, regex, prompt=None):
    return model.grammars.matcher(grammar_of(None, regex), prompt or model.opening)


def allowed(model, matcher):
    return allowed_tokens(model.grammars, [matcher], WIDTH)[0]


def pick(model, tokens, rng):
    """Tags and punctuation are favoured, so that thoughts and replies end."""
    favoured = {*model.spelled('"]},'), *model.tokenizer.info.added}
    tokens = [token for token in tokens if token not in model.tokenizer.stop_tokens]
    return tokens and rng.choices(tokens, [60 if token in favoured else 1 for token in tokens])


def walk(model, matcher, rng):
    """Move a matcher along some drafts, mostly allowed. Return them and the masks on the way."""
    drafts, masks = [], [allowed(model, matcher)]
    for _ in range(rng.randrange(8)):
        drafts += pick(model, masks[-1] if rng.random() < 0.9 else range(WIDTH), rng)
        if len(drafts) < len(masks) or drafts[-1] not in masks[-1]:
            break
        matcher.accept(drafts[-1])
        if matcher.is_complete:
            break
        masks.append(allowed(model, matcher))
    return drafts, masks


@pytest.mark.parametrize(
    ("name", "tags"),
    [(QWEN, "added"), (QWEN, "text"), *((name, "special") for name in (GPT_OSS, GEMMA, MISTRAL))],
)
def test_masks_along_drafts_are_those_of_fresh_matchers(load, name, tags):
    model, rng, accepted = load(name, tags), random.Random(0), 0
    running = {start(model): (start, []) for start in [*KINDS.values()] * 2}
    for _ in range(12):
        walks = []
        for start, reply in running.values():
            fresh = start(model)
            for token in reply:
                fresh.accept(token)
            walks.append(walk(model, fresh, rng))
        drafts, expected = zip(*walks, strict=True)

        assert allowed_along(model.grammars, [*running], drafts, WIDTH) == [*expected]

        for matcher, (tokens, masks) in zip([*running], walks, strict=True):
            kept = rng.randrange(len(masks))
            accepted += kept
            for token in tokens[:kept] + pick(model, masks[kept], rng):
                matcher.accept(token)
                running[matcher][1].append(token)
            assert matcher.error is None
            if matcher.is_complete:
                del running[matcher]
    assert accepted > 20


@pytest.mark.parametrize("tags", ["added", "special", "text"])
def test_drafts_may_pass_through_a_whole_thought(load, tags):
    model = load(QWEN, tags)
    reply = model.tokenizer.encode("<think>hm</think>\nyes")
    matcher, fresh, expected = of_regex(model, "yes"), of_regex(model, "yes"), []
    for token in reply:
        expected.append(allowed(model, fresh))
        fresh.accept(token)
    assert fresh.is_complete

    for done, token in enumerate(reply):
        assert allowed_along(model.grammars, [matcher], [reply[done:]], WIDTH) == [expected[done:]]
        matcher.accept(token)
    assert matcher.is_complete


@pytest.mark.parametrize("draft", [-1, WIDTH - 1, WIDTH])
def test_a_draft_that_is_no_token_is_forbidden(load, draft):
    model = load(QWEN, "added")
    matcher = of_regex(model, ".*")
    assert allowed_along(model.grammars, [matcher], [[draft]], WIDTH) == [[allowed(model, matcher)]]


def test_drafts_without_an_end_token_in_the_logits(load):
    model = load(QWEN, "added")
    a, b, c = model.spelled("abc")
    prompt = model.tokenizer.encode("</think>")
    with contextlib.closing(Grammars(model.tokenizer, 256)) as grammars:
        matchers = [grammars.matcher(grammar_of(None, regex), prompt) for regex in ("abc", "ca")]
        masks = allowed_along(grammars, matchers, [[a, b], [c]], 256)
    assert masks == [[[a], [b], [c]], [[c], [a]]]


@pytest.mark.parametrize("thought", ["", "<think>hm</think>"])
def test_a_draft_into_too_complex_a_state_fails_only_a_reply_that_goes_there(
    load, monkeypatch, thought
):
    limits = functools.partial(llguidance.LLParserLimits, max_lexer_states=60)
    monkeypatch.setattr(llguidance, "LLParserLimits", limits)
    model = load(QWEN, "added")
    branches = "|".join(f"{letter}{{2}}{ord(letter)}" for letter in string.ascii_letters)
    regex = f"--(ok|!!({branches}))"
    careful, bold = of_regex(model, regex), of_regex(model, regex)
    begun, *drafts = model.tokenizer.encode(thought + "--!!A")
    for matcher in (careful, bold):
        matcher.accept(begun)

    masks, _ = allowed_along(model.grammars, [careful, bold], [drafts, drafts], WIDTH)

    assert len(masks) == len(drafts) - 1
    assert model.allows(careful, [*drafts[:-3], *model.spelled("ok")])
    assert not model.allows(bold, drafts)
    assert "states" in bold.error
