"""Turns a schema, a regex or the rules of tools into a parser of llguidance."""

import functools
import json
import re
import textwrap
from typing import TYPE_CHECKING, Any

from core.errors import ArchfitError
from core.syntax.markup import Thought
from core.syntax.rules import JSON_OPTIONS
from core.text.schema import Grammar
from core.text.thinking import GAP, Thinking
from core.text.tokenizer import Tokenizer
from core.text.trials import GrammarTrials

if TYPE_CHECKING:
    from llguidance import LLMatcher

_KEPT_GRAMMARS = 64
_GAP = rf"[ \t\r\n]{{0,{GAP}}}"
_OPTIONS = '%llguidance {"no_forcing": true}'
"""Forcing one spelling of fixed text would take an encoder, which only the worker has."""


class Compiler:
    """Compiles grammars for one vocabulary.

    Each reply has a parser compiled for it, which takes about a millisecond. Copies of one parser
    would share their lexer and its lock, so the pool could fill only one of their masks at a time.
    """

    def __init__(self, tokenizer: Tokenizer, vocabulary: int, trials: GrammarTrials) -> None:
        from llguidance import LLTokenizer, TokenizerWrapper

        self._tokenizer, self._trials, spellings = tokenizer, trials, tokenizer.spellings()
        self._markup = tokenizer.markup
        self.thinking = Thinking(self._markup, spellings, tokenizer.special_ids)
        stops = sorted(i for i in tokenizer.stop_tokens if 0 <= i < vocabulary)
        self.invented = [] if stops else [vocabulary]  # llguidance needs an end token.
        self.ends, self.size = stops + self.invented, vocabulary + len(self.invented)

        named = {i: name for i, name in tokenizer.special_tokens.items() if i < vocabulary}
        self._special_tags = {name: f"<[{i}]>" for i, name in named.items()}

        # To llguidance, a token without bytes does not exist, and one that starts with 0xFF, which
        # UTF-8 never uses, is special and can only be named by its id.
        texts = {i: text for i, text in spellings.items() if b"\xff" not in text}
        texts |= {i: b"\xff<%d>" % i for i in [*self.ends, *named]}
        tokens = [texts.get(i, b"") for i in range(self.size)]
        self._space = max((i for i, text in enumerate(tokens) if text == b" "), default=None)
        wrapper = TokenizerWrapper(_Tokens(tokens, self.ends[0]))
        self._tokens = LLTokenizer(wrapper, eos_token=self.ends)

        self._checked = functools.lru_cache(_KEPT_GRAMMARS)(self._check)

    def source(self, grammar: Grammar, start: str) -> str:
        """Check the grammar, and put it under the rule `start`."""
        return _source(start, self._checked(grammar))

    def free_text(self) -> str:
        """Return the source of the thinking."""
        return _source(f"/(?s:.*)/ {self._special_tags.get(self._markup.closer, '')}")

    def parser(self, source: str) -> "LLMatcher":
        from llguidance import LLMatcher, LLParserLimits

        limits = LLParserLimits(verbose_errors=False)
        parser = LLMatcher(self._tokens, source, log_level=0, limits=limits)
        parser.compute_bitmask()  # Only this shows that a grammar matches nothing.
        return parser

    def start(self, grammar: Grammar, prompt: list[int], thought: Thought) -> str:
        """Return the rule for a reply that does not begin inside the thinking."""
        markup = self._markup
        if markup.next_turn and thought is Thought.OPTIONAL:
            rule = self._after_header(grammar)
        elif markup.next_turn and grammar.keyword == "tools":  # A call needs a turn of its own.
            rule = f"{self._sequence(markup.closer)} {self.after_thought(grammar)}"
        elif grammar.keyword != "regex":
            rule = f"/{_GAP}/ @answer"
        elif self._drops_space(prompt):
            rule = f"<[{self._space}]> @answer"
        else:
            rule = "@answer"
        if thought is Thought.OPTIONAL:
            rule += f" | {self._sequence(*markup.opening)}"
            if markup.opening[-1] not in self._special_tags:  # Its last token may go on a little.
                rule += f" /{_GAP}/"
        return rule

    def after_thought(self, grammar: Grammar) -> str:
        """Return the rule for what follows the closing tag."""
        if not self._markup.next_turn:
            return f"/{_GAP}/ @answer"
        return f"{self._sequence(*self._markup.next_turn)} {self._after_header(grammar)}"

    def _after_header(self, grammar: Grammar) -> str:
        """The rules of tools write their own headers."""
        header = () if grammar.keyword == "tools" else self._markup.answer_header
        return f"{self._sequence(*header)} @answer"

    def _sequence(self, *pieces: str) -> str:
        return " ".join(self._special_tags.get(piece, json.dumps(piece)) for piece in pieces)

    def _drops_space(self, prompt: list[int]) -> bool:
        """SentencePiece drops a text's first space, which after an empty prompt is the reply's."""
        if self._space is None:
            return False
        return self._tokenizer.detokenizer(prompt).add([self._space, self._space], True) == " "

    def _check(self, grammar: Grammar) -> dict[str, Any]:
        """Return the user's part as a grammar of its own, so that it is never read as a rule."""
        # The trial's vocabulary is only bytes, so there every tag is text.
        if not self._trials.survives(_source("@answer", _answer(grammar, {}))):
            raise ArchfitError(f"{grammar.keyword} is too deep or too slow to compile")
        # Alone, an answer that matches nothing cannot hide behind whitespace or a tag.
        answer = _answer(grammar, self._special_tags)
        if (parser := self.parser(_source("@answer", answer))).is_error():
            raise ArchfitError(f"{grammar.keyword} cannot be used: {cause_of(parser)}")
        return answer


class _Tokens:
    """A vocabulary in the form that llguidance's wrapper reads."""

    bos_token_id = None

    def __init__(self, tokens: list[bytes], end: int) -> None:
        self.tokens, self.eos_token_id = tokens, end

    def __call__(self, text: bytes) -> list[int]:
        """Encode nothing, as nothing is forced."""
        return []


def _answer(grammar: Grammar, special_tags: dict[str, str]) -> dict[str, Any]:
    from llguidance import regex_to_lark

    if grammar.keyword == "json_schema":
        schema = json.loads(grammar.source) | {"x-guidance": JSON_OPTIONS}
        return {"name": "answer", "json_schema": schema}
    if grammar.keyword == "regex":
        lines = [f"start: /{regex_to_lark(grammar.source, 'dws')}/"]
    else:
        tags = (special_tags.get(tag, json.dumps(tag)) for tag in grammar.tags)
        lines = [grammar.source, *(f"tag_{index}: {tag}" for index, tag in enumerate(tags))]
    return {"name": "answer", "lark_grammar": "\n".join(lines)}


def _source(start: str, *others: dict[str, Any]) -> str:
    return json.dumps({"grammars": [{"lark_grammar": f"{_OPTIONS}\nstart: {start}"}, *others]})


def cause_of(parser: "LLMatcher") -> str:
    """Cut llguidance's report down to a line that does not quote the grammar."""
    report = parser.get_error()
    if report.startswith("NoExtension"):
        return "no text that this vocabulary can write would match"
    found = re.search(r"^error: (.*)", report, re.MULTILINE) or re.search(
        r"\(in regex\): ([^;\n]*)", report
    )
    return textwrap.shorten(found[1] if found else report.partition("\n")[0], 200)
