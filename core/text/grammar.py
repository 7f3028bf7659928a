"""Structured output: the tokens that may come next in a reply, as llguidance computes them."""

import copy
import threading
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from core.syntax.markup import Thought
from core.text.grammar_compiler import Compiler, cause_of
from core.text.schema import Grammar, grammar_of
from core.text.thinking import thought_after
from core.text.tokenizer import Tokenizer
from core.text.trials import GrammarTrials

if TYPE_CHECKING:
    from llguidance import LLExecutor

__all__ = ["Grammar", "Grammars", "Matcher", "grammar_of"]


class Grammars:
    """Makes matchers for one model and fills their masks. It loads nothing until first use."""

    def __init__(self, tokenizer: Tokenizer, vocabulary: int) -> None:
        """`vocabulary` is the width of the logits, which need not be the tokenizer's size."""
        self._tokenizer, self._vocabulary = tokenizer, vocabulary
        self._lock, self._trials = threading.Lock(), GrammarTrials()
        self._compiler: Compiler | None = None
        self._pool: LLExecutor | None = None

    def matcher(self, grammar: Grammar, prompt: list[int]) -> "Matcher":
        """Start a reply to `prompt`. Any thread may call this."""
        with self._lock:
            compiler = self._compiler or Compiler(self._tokenizer, self._vocabulary, self._trials)
            self._compiler = compiler
        return Matcher(self, compiler, grammar, prompt, thought_after(prompt, self._tokenizer))

    def fill_draft_masks(
        self, matchers: Sequence["Matcher"], drafts: Sequence[Sequence[int]], out: NDArray[np.int32]
    ) -> list[int]:
        """Set bit `t % 32` of `out[i, j, t // 32]` where matcher `i` allows `t` after `j` drafts.

        Return how many of its drafts each matcher may accept. The run ends before a draft that is
        forbidden, or that would complete or break the grammar, and later masks hold anything. No
        draft may be a stop token. The matchers stay where they are.
        """
        counts = [0] * len(matchers)
        self._fill(dict(enumerate(matchers)), out, 0)

        # llguidance's rollback cannot leave an error, so forks follow the drafts.
        forks = {i: m._fork() for i, m in enumerate(matchers) if drafts[i] and m._takes_drafts}
        running, row = forks, 0
        while running:
            running = {
                i: fork
                for i, fork in running.items()
                if row < len(drafts[i]) and fork._follows(drafts[i][row], out[i, row])
            }
            row += 1
            self._fill(running, out, row)
            running = {i: fork for i, fork in running.items() if fork.error is None}
            for i in running:
                counts[i] = row
        for i, fork in forks.items():
            if fork.error is not None:
                matchers[i]._recover()
        return counts

    def close(self) -> None:
        """End the trials' process. The pool's threads end within moments."""
        self._trials.close()
        self._pool = self._compiler = None

    def _fill(self, matchers: Mapping[int, "Matcher"], out: NDArray[np.int32], row: int) -> None:
        """Write the mask of `matchers[i]` to `out[i, row]`.

        One call into a pool does them all. One by one, the caller would have to win the GIL back
        after each.
        """
        from llguidance import LLExecutor
        from llguidance.numpy import fill_next_token_bitmask_par

        if not matchers:
            return
        self._pool = self._pool or LLExecutor()
        words = -(-next(iter(matchers.values()))._compiler.size // 32)
        # An invented end token may take a word of its own.
        is_direct = words == out.shape[2] and out.flags.c_contiguous
        masks = out if is_direct else np.empty((*out.shape[:2], words), np.int32)
        parsers = [(matcher._parser, i * out.shape[1] + row) for i, matcher in matchers.items()]
        fill_next_token_bitmask_par(self._pool, parsers, masks.reshape(-1, words))
        bits = masks.view(np.uint32).data
        for i, matcher in matchers.items():
            for token in matcher._vetoes():
                bits[i, row, token // 32] &= ~(1 << token % 32)
            if not is_direct:
                out[i, row] = masks[i, row, : out.shape[2]]


class Matcher:
    """One reply's place in its grammar.

    The end of the thinking is found here and not by the grammar. That would take a lazy regex, for
    which llguidance tries every token of the vocabulary at every step.
    """

    def __init__(
        self,
        owner: Grammars,
        compiler: Compiler,
        grammar: Grammar,
        prompt: list[int],
        thought: Thought,
    ) -> None:
        self.owner = owner
        """It fills the masks, of all its matchers together."""

        self._compiler, self._thinking, self._thought = compiler, compiler.thinking, thought
        self._is_refused = self._has_recovered = False

        if thought is not Thought.NONE:
            self._answer_source = compiler.source(grammar, compiler.after_thought(grammar))
        if thought is Thought.BEGUN:
            self._first_source = compiler.free_text()
        else:
            self._first_source = compiler.source(grammar, compiler.start(grammar, prompt, thought))
        self._begin()

    def _begin(self) -> None:
        """Go to the start of the reply, with new parsers."""
        self._reply: list[int] = []
        # This is the reply so far, for as long as it may turn out to be the opening tag.
        self._opening = b"" if self._thought is Thought.OPTIONAL else None
        # This is as much of the closing tag as has been written, or None outside the thinking.
        self._closing = b"" if self._thought is Thought.BEGUN else None

        self._parser = self._compiler.parser(self._first_source)
        if self._thought is not Thought.NONE:
            self._answer = self._compiler.parser(self._answer_source)

    @property
    def is_complete(self) -> bool:
        return self._parser.is_stopped() and self.error is None

    @property
    def error(self) -> str | None:
        if self._is_refused:
            return "a token was chosen that the grammar does not allow"
        return cause_of(self._parser) if self._parser.is_error() else None

    def accept(self, token: int) -> None:
        self._reply.append(token)
        if token in self._vetoes():
            self._is_refused = True
        elif not self._parser.consume_token(token):
            return
        elif self._closing is not None:
            self._closing = self._thinking.closing(self._closing, token)
            if self._closing is None:
                self._parser = self._answer.deep_copy()  # Forks share the original.
        elif self._opening is not None:
            text, opener = self._opening + self._thinking.text(token), self._thinking.opener
            if text.startswith(opener):
                self._closing, self._parser = b"", self._compiler.parser(self._compiler.free_text())
            self._opening = text if opener.startswith(text) and text != opener else None

    def _vetoes(self) -> list[int]:
        """The tokens that are not allowed, whatever the parser says."""
        if self._closing is None:
            return self._compiler.invented
        return self._compiler.ends + self._thinking.overruns[self._closing]

    @property
    def _takes_drafts(self) -> bool:
        """Recovering costs as much as the whole reply did, so no reply may need it twice."""
        return not self._has_recovered and self.error is None

    def _fork(self) -> "Matcher":
        fork = copy.copy(self)
        fork._parser, fork._reply = self._parser.deep_copy(), []
        return fork

    def _follows(self, draft: int, mask: NDArray[np.int32]) -> bool:
        """Accept a draft if `mask` allows it, and say whether the grammar goes on after it."""
        if not (0 <= draft < 32 * len(mask) and mask.item(draft // 32) >> draft % 32 & 1):
            return False
        self.accept(draft)
        return not self._parser.is_stopped()

    def _recover(self) -> None:
        """Read the reply again, as a fork's error stays in the lexer that it shares with us."""
        reply, self._has_recovered = self._reply, True
        self._begin()
        for token in reply:
            self.accept(token)
            # The limit on a mask's work counts only what earlier masks have not done.
            self._parser.compute_bitmask()
