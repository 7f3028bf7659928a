"""Structured output: the tokens that may come next in a reply, as llguidance computes them."""

import functools
import json
import re
import textwrap
import threading
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from core.errors import ArchfitError
from core.syntax.markup import Thought
from core.syntax.rules import JSON_OPTIONS
from core.text.schema import Grammar, grammar_of
from core.text.thinking import GAP, Thinking, thought_after
from core.text.tokenizer import Tokenizer
from core.text.trials import GrammarTrials

if TYPE_CHECKING:
    from llguidance import LLExecutor, LLMatcher

__all__ = ["Grammar", "Grammars", "Matcher", "grammar_of"]

_KEPT_GRAMMARS = 64
_GAP = rf"[ \t\r\n]{{0,{GAP}}}"
_OPTIONS = '%llguidance {"no_forcing": true}'
"""Forcing one spelling of fixed text would take an encoder, which only the worker has."""


class Grammars:
    """Makes matchers for one model and fills their masks. It loads nothing until first use."""

    def __init__(self, tokenizer: Tokenizer, vocabulary: int) -> None:
        """`vocabulary` is the width of the logits, which need not be the tokenizer's size."""
        self._tokenizer, self._vocabulary = tokenizer, vocabulary
        self._lock, self._trials = threading.Lock(), GrammarTrials()
        self._compiler: _Compiler | None = None
        self._pool: LLExecutor | None = None

    def matcher(self, grammar: Grammar, prompt: list[int]) -> "Matcher":
        """Start a reply to `prompt`. Any thread may call this."""
        with self._lock:
            compiler = self._compiler or _Compiler(self._tokenizer, self._vocabulary, self._trials)
            self._compiler = compiler
        return Matcher(self, compiler, grammar, prompt, thought_after(prompt, self._tokenizer))

    def fill_masks(self, matchers: Sequence["Matcher"], out: NDArray[np.int32]) -> None:
        """Set bit `t % 32` of `out[row, t // 32]` where `matchers[row]` allows token `t`.

        One call into a pool does all rows. Row by row, the caller would have to win the GIL back
        after each.
        """
        from llguidance import LLExecutor
        from llguidance.numpy import fill_next_token_bitmask_par

        if not matchers:
            return
        self._pool = self._pool or LLExecutor()
        words = -(-matchers[0]._compiler.size // 32)
        masks = out if words == out.shape[1] else np.empty((len(out), words), np.int32)
        parsers = [(matcher._parser, row) for row, matcher in enumerate(matchers)]
        fill_next_token_bitmask_par(self._pool, parsers, masks)
        bits = masks.view(np.uint32).data
        for row, matcher in enumerate(matchers):
            for token in matcher._vetoes():
                bits[row, token // 32] &= ~(1 << token % 32)
        if masks is not out:  # The invented end token took a word of its own.
            out[:] = masks[:, :-1]

    def close(self) -> None:
        """End the trials' process. The pool's threads end within moments."""
        self._trials.close()
        self._pool = self._compiler = None


class Matcher:
    """One reply's place in its grammar.

    The end of the thinking is found here and not by the grammar. That would take a lazy regex, for
    which llguidance tries every token of the vocabulary at every step.
    """

    def __init__(
        self,
        owner: Grammars,
        compiler: "_Compiler",
        grammar: Grammar,
        prompt: list[int],
        thought: Thought,
    ) -> None:
        self.owner = owner
        """It fills the masks, of all its matchers together."""

        self._compiler, self._thinking = compiler, compiler.thinking
        self._is_refused = False

        # This is the reply so far, for as long as it may turn out to be the opening tag.
        self._opening = b"" if thought is Thought.OPTIONAL else None
        # This is as much of the closing tag as has been written, or None outside the thinking.
        self._closing = b"" if thought is Thought.BEGUN else None

        if thought is not Thought.NONE:
            self._answer = compiler.compile(grammar, compiler.after_thought(grammar))
        if thought is Thought.BEGUN:
            self._parser = compiler.free_text()
        else:
            self._parser = compiler.compile(grammar, compiler.start(grammar, prompt, thought))

    @property
    def is_complete(self) -> bool:
        return self._parser.is_stopped() and self.error is None

    @property
    def error(self) -> str | None:
        if self._is_refused:
            return "a token was chosen that the grammar does not allow"
        return _cause(self._parser) if self._parser.is_error() else None

    def accept(self, token: int) -> None:
        if token in self._vetoes():
            self._is_refused = True
        elif not self._parser.consume_token(token):
            return
        elif self._closing is not None:
            self._closing = self._thinking.closing(self._closing, token)
            if self._closing is None:
                self._parser = self._answer
        elif self._opening is not None:
            text, opener = self._opening + self._thinking.text(token), self._thinking.opener
            if text.startswith(opener):
                self._closing, self._parser = b"", self._compiler.free_text()
            self._opening = text if opener.startswith(text) and text != opener else None

    def _vetoes(self) -> list[int]:
        """The tokens that are not allowed, whatever the parser says."""
        if self._closing is None:
            return self._compiler.invented
        return self._compiler.ends + self._thinking.overruns[self._closing]


class _Compiler:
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

    def compile(self, grammar: Grammar, start: str) -> "LLMatcher":
        return self._parser(_source(start, self._checked(grammar)))

    def free_text(self) -> "LLMatcher":
        return self._parser(_source(f"/(?s:.*)/ {self._special_tags.get(self._markup.closer, '')}"))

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
        if (parser := self._parser(_source("@answer", answer))).is_error():
            raise ArchfitError(f"{grammar.keyword} cannot be used: {_cause(parser)}")
        return answer

    def _parser(self, source: str) -> "LLMatcher":
        from llguidance import LLMatcher, LLParserLimits

        limits = LLParserLimits(verbose_errors=False)
        parser = LLMatcher(self._tokens, source, log_level=0, limits=limits)
        parser.compute_bitmask()  # Only this shows that a grammar matches nothing.
        return parser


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


def _cause(parser: "LLMatcher") -> str:
    """Cut llguidance's report down to a line that does not quote the grammar."""
    report = parser.get_error()
    if report.startswith("NoExtension"):
        return "no text that this vocabulary can write would match"
    found = re.search(r"^error: (.*)", report, re.MULTILINE) or re.search(
        r"\(in regex\): ([^;\n]*)", report
    )
    return textwrap.shorten(found[1] if found else report.partition("\n")[0], 200)
