"""The tokenizer's process: transformers' own tokenizer, answering pickled calls.

If torch can be imported, importing transformers takes several seconds and holds the GIL, so a
thread would delay the first token by that much. A process can also be ended if a template never
returns.
"""

import contextlib
import faulthandler
import gc
import os
import pickle
import sys
import threading
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from core.errors import ArchfitError, summarize
from core.text.chat import ChatTemplate, Conversation
from core.text.control_tokens import ControlTokens
from core.text.spelling import speller

READY = b"\x1earchfit tokenizer\n"
"""Precedes the answers. Whatever was printed while the interpreter started comes before it."""

_TRIAL_STACK_BYTES = 2**20
"""Less than the threads have that compile a grammar after its trial, and compute its masks."""


class TokenizerInfo(NamedTuple):
    """What the parent needs in order to decode, and to answer without a call."""

    tokens: dict[int, str]
    """Each id's token, without the special tokens."""

    decoder: Any
    """The tokenizers library's decoder, if there is one. Otherwise the parent calls `join`."""

    eos: int | None
    added: dict[int, str]
    """The names of the added tokens, special or not."""

    chat_template: str


class Worker:
    _control: ControlTokens | None = None

    def ready(self) -> None:
        """The first call of a process that loads no tokenizer."""

    def load(self, folder: str) -> TokenizerInfo:
        self._tokenizer = tokenizer = _from_pretrained(folder)
        vocabulary = tokenizer.get_vocab()
        if vocabulary.keys() <= tokenizer.get_added_vocab().keys():
            raise ArchfitError(f"{type(tokenizer).__name__} finds no vocabulary in these files")
        return TokenizerInfo(
            tokens=self._without_special(vocabulary),
            decoder=tokenizer.backend_tokenizer.decoder if tokenizer.is_fast else None,
            eos=tokenizer.eos_token_id,
            added={i: token.content for i, token in tokenizer.added_tokens_decoder.items()},
            chat_template=str(tokenizer.chat_template or ""),
        )

    def encode(self, text: str) -> list[int]:
        return list(self._tokenizer(text).input_ids)

    def encode_chat(self, conversation: Conversation, limit: int, seconds: float) -> list[int]:
        template = ChatTemplate(self._tokenizer, seconds)
        self._control = self._control or ControlTokens(self._tokenizer, template.plain_turns())
        conversation = template.adapt(conversation)
        if len(text := self._control.render(conversation, template.render)) > limit:
            raise ArchfitError(f"it wrote {len(text):,} characters, and the limit is {limit:,}")
        return self._control.encode(conversation, text, template.render)

    def try_render(self, conversation: Conversation, seconds: float) -> str | None:
        template = ChatTemplate(self._tokenizer, seconds)
        return template.attempt(template.adapt(conversation))

    def decode(self, ids: list[int]) -> str:
        return str(self._tokenizer.decode(ids, clean_up_tokenization_spaces=False))

    def join(self, tokens: list[str]) -> str:
        return str(self._tokenizer.convert_tokens_to_string(tokens))

    def spellings(self) -> dict[int, bytes]:
        if (spell := speller(self.join)) is None:
            raise ArchfitError("structured output needs a byte-level or SentencePiece vocabulary")
        return {i: spell(t) for i, t in self._without_special(self._tokenizer.get_vocab()).items()}

    def try_grammar(self, grammar: str, seconds: float) -> None:
        """Compile a grammar, and end this process if that takes too long or too much stack."""
        from llguidance import LLMatcher, LLTokenizer

        threading.stack_size(_TRIAL_STACK_BYTES)
        trial = threading.Thread(
            target=lambda: LLMatcher(LLTokenizer("byte"), grammar, log_level=0).compute_bitmask()
        )
        faulthandler.dump_traceback_later(seconds, exit=True)
        trial.start()
        trial.join()
        faulthandler.cancel_dump_traceback_later()

    def _without_special(self, vocabulary: dict[str, int]) -> dict[int, str]:
        skipped = {i for i, token in self._tokenizer.added_tokens_decoder.items() if token.special}
        return {i: token for token, i in vocabulary.items() if i not in skipped}


def _from_pretrained(folder: str) -> Any:
    """Load with AutoTokenizer, except in two cases where only plain tokenizer.json works."""
    from transformers import AutoTokenizer, LlamaTokenizer, PreTrainedTokenizerFast

    try:
        # Mistral's own library, if it happens to be installed, would bypass the chat template.
        found = AutoTokenizer.from_pretrained(folder, trust_remote_code=False, mistral_format=False)
    except ValueError as error:  # the class may be the checkpoint's own code, which is never run
        if "trust_remote_code" not in str(error) or not Path(folder, "tokenizer.json").exists():
            raise
        return PreTrainedTokenizerFast.from_pretrained(folder)
    # DeepSeek's Llamas name a class for SentencePiece, and spell a space as byte-level BPE does.
    # transformers 5.17 then drops every space, and later releases fall back as this does.
    if type(found) is LlamaTokenizer and {"\u2581", "\u0120"} & found.vocab.keys() == {"\u0120"}:
        return PreTrainedTokenizerFast.from_pretrained(folder)
    return found


def serve() -> NoReturn:
    """Answer calls until the parent closes the pipe."""
    sys.modules["torch"] = None  # type: ignore[assignment]
    calls, answers, worker = sys.stdin.buffer, os.fdopen(os.dup(1), "wb"), Worker()
    os.dup2(2, 1)
    answers.write(READY)
    # The first call loads the tokenizer, and makes too little garbage to be worth collecting.
    gc.disable()
    with contextlib.suppress(EOFError, BrokenPipeError):
        while True:
            pickle.dump(_answer(worker, *pickle.load(calls)), answers)
            answers.flush()
            if not gc.isenabled():
                gc.freeze()
                gc.enable()
    os._exit(0)


def _answer(worker: Worker, method: str, arguments: tuple[Any, ...]) -> tuple[Any, str | None]:
    """Return (result, None), or (None, the problem)."""
    try:
        return getattr(worker, method)(*arguments), None
    except BaseException as error:  # a panic in Rust is no Exception
        return None, str(error) if isinstance(error, ArchfitError) else summarize(error)
