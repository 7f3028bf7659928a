"""The tokenizer's process: transformers' own tokenizer, answering pickled calls.

With torch in sight, importing transformers takes several seconds and holds the GIL, so a thread
would delay the first token by that much. A process can also be ended if a template never returns.
"""

import contextlib
import gc
import os
import pickle
import sys
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from core.errors import ArchfitError, summarize
from core.text.chat import ChatTemplate, Conversation
from core.text.special_tokens import SpecialTokens

READY = b"\x1earchfit tokenizer\n"
"""Precedes the answers. Whatever was printed while the interpreter started comes before it."""


class Facts(NamedTuple):
    """What the parent needs in order to decode, and to answer without a call."""

    tokens: dict[int, str]
    """Without the special ones."""

    decoder: Any
    """That of the tokenizers library, if there is one. Otherwise, call `join`."""

    eos: int | None
    has_chat_template: bool


class Worker:
    def load(self, root: str, name: str) -> Facts:
        """From the folder `name` in `root`."""
        with contextlib.chdir(root):
            self._tokenizer = tokenizer = _from_pretrained(name)
        vocabulary = tokenizer.get_vocab()
        if vocabulary.keys() <= tokenizer.get_added_vocab().keys():
            raise ArchfitError(f"{type(tokenizer).__name__} finds no vocabulary in these files")
        self._special = SpecialTokens(tokenizer)
        return Facts(
            tokens={i: token for token, i in vocabulary.items() if i not in self._special.ids},
            decoder=tokenizer.backend_tokenizer.decoder if tokenizer.is_fast else None,
            eos=tokenizer.eos_token_id,
            has_chat_template=bool(tokenizer.chat_template),
        )

    def encode(self, text: str) -> list[int]:
        return list(self._tokenizer(text).input_ids)

    def encode_chat(self, conversation: Conversation, limit: int, seconds: float) -> list[int]:
        template = ChatTemplate(self._tokenizer, seconds)
        conversation = template.adapt(conversation)
        if len(text := template.render(conversation)) > limit:
            raise ArchfitError(f"it wrote {len(text):,} characters, and the limit is {limit:,}")
        masked = Conversation(*self._special.mask(list(conversation)))
        return self._special.encode(
            text, text if masked == conversation else template.render(masked)
        )

    def join(self, tokens: list[str]) -> str:
        return str(self._tokenizer.convert_tokens_to_string(tokens))


def _from_pretrained(folder: str) -> Any:
    from transformers import AutoTokenizer, PreTrainedTokenizerFast

    try:
        # Mistral's own library, if it happens to be installed, would bypass the chat template.
        return AutoTokenizer.from_pretrained(folder, trust_remote_code=False, mistral_format=False)
    except ValueError as error:
        if "trust_remote_code" not in str(error) or not Path(folder, "tokenizer.json").exists():
            raise
    # The class is the checkpoint's own code, which is never run. The file says the same without it.
    return PreTrainedTokenizerFast.from_pretrained(folder)


def serve() -> NoReturn:
    """Until the parent closes the pipe."""
    sys.modules["torch"] = None  # type: ignore[assignment]
    calls, answers, worker = sys.stdin.buffer, os.fdopen(os.dup(1), "wb"), Worker()
    os.dup2(2, 1)
    answers.write(READY)
    gc.disable()  # the first call loads, and makes no garbage worth the time of looking for it
    with contextlib.suppress(EOFError, BrokenPipeError):
        while True:
            pickle.dump(_answer(worker, *pickle.load(calls)), answers)
            answers.flush()
            if not gc.isenabled():
                gc.freeze()
                gc.enable()
    os._exit(0)


def _answer(worker: Worker, method: str, arguments: tuple[Any, ...]) -> tuple[Any, str | None]:
    """The result, or else the problem."""
    try:
        return getattr(worker, method)(*arguments), None
    except BaseException as error:  # a panic in Rust is no Exception
        return None, str(error) if isinstance(error, ArchfitError) else summarize(error)
