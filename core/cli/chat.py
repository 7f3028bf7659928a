"""`archfit chat`."""

import asyncio
import bisect
import contextlib
import io
import logging
import re
import sys
import time
from collections.abc import Coroutine, Iterator
from typing import Annotated, Any

import attrs
import typer

import core
from core.cli.commands import Model
from core.cli.followers import follow, is_follower
from core.cli.loading import load
from core.errors import printable

_HELP = (
    "Enter sends, and Alt-Enter adds a line. Ctrl-C stops a reply. "
    "/clear starts anew, and /exit or Ctrl-D leaves."
)

_Turns = list[dict[str, Any]]
_Writing = Coroutine[None, None, None]


def chat(
    model: Model,
    system: Annotated[str | None, typer.Option(help="The system message.")] = None,
    think: Annotated[
        bool | None, typer.Option(help="Reason before answering. Default: as the template says.")
    ] = None,
    temperature: Annotated[
        float | None, typer.Option(help="0 is greedy. Default: the checkpoint's, or 1.")
    ] = None,
    top_k: Annotated[
        int | None, typer.Option(help="Sample among so many tokens. Default: the checkpoint's.")
    ] = None,
    top_p: Annotated[
        float | None,
        typer.Option(help="Sample within this probability. Default: the checkpoint's."),
    ] = None,
    presence_penalty: Annotated[
        float | None, typer.Option(help="Discourages repetition. Default: the checkpoint's.")
    ] = None,
    seed: Annotated[int | None, typer.Option(help="Makes a conversation repeatable.")] = None,
    **keywords: Any,
) -> None:
    """Talk to a model in the terminal."""
    from core.engine.sampling_params import SamplingParams

    options = {"temperature": temperature, "top_k": top_k, "top_p": top_p}
    options |= {"presence_penalty": presence_penalty, "seed": seed}
    given: dict[str, Any] = {name: value for name, value in options.items() if value is not None}
    SamplingParams(**given)  # This refuses a bad value before the model loads.
    if is_follower(keywords):
        follow(model, keywords)
        return
    logging.getLogger("archfit").setLevel(logging.INFO)
    with load(model, keywords) as llm:
        if not llm.has_chat_template:
            raise core.ArchfitError(
                f"{model} has no chat template: take its instruct or chat version, "
                "or continue a text with `archfit generate`"
            )
        conversation = _Conversation(
            llm,
            _Terminal() if sys.stdin.isatty() and sys.stdout.isatty() else _Pipe(),
            opening=[] if system is None else [{"role": "system", "content": system}],
            sampling={"temperature": 1.0} | llm.sampling_defaults | given,
            template_args={} if think is None else {"enable_thinking": think},
        )
        conversation.check_template()
        conversation.run()


class _Pipe:
    """Reads a message from each line, and prints only what the replies say."""

    is_interactive = False

    @contextlib.contextmanager
    def messages(self) -> Iterator[Iterator[str]]:
        if isinstance(sys.stdin, io.TextIOWrapper):  # Bad bytes then fail only their own turn.
            sys.stdin.reconfigure(errors="surrogateescape")
        yield (line.rstrip("\r\n") for line in sys.stdin)

    def write(self, part: "core.Message") -> None:
        print(printable(part.content) if sys.stdout.isatty() else part.content, end="", flush=True)

    def note(self, text: str) -> None:
        print(text, file=sys.stderr, flush=True)

    async def watch(self, writing: _Writing) -> None:
        try:
            await writing
        finally:
            print(flush=True)


class _Terminal:
    """Reads messages with line editing and a history, and dims all but what the replies say."""

    is_interactive = True

    def __init__(self) -> None:
        from prompt_toolkit import PromptSession
        from prompt_toolkit.key_binding import KeyBindings

        keys = KeyBindings()
        keys.add("escape", "enter")(lambda event: event.current_buffer.insert_text("\n"))
        self._session = PromptSession[str](">>> ", key_bindings=keys, prompt_continuation="... ")
        self._is_reasoning = False

    @contextlib.contextmanager
    def messages(self) -> Iterator[Iterator[str]]:
        """Meanwhile Ctrl-C is a key. As a signal it would reach torchrun, which ends every rank."""
        self.note(_HELP)
        with self._session.input.raw_mode():
            yield self._prompts()

    def _prompts(self) -> Iterator[str]:
        while True:
            try:
                yield self._session.prompt()
            except KeyboardInterrupt:  # This drops what has been typed.
                continue
            except EOFError:
                return

    def write(self, part: "core.Message") -> None:
        text = _dimmed(part.reasoning) if part.reasoning else ""
        self._is_reasoning |= bool(part.reasoning)
        if part.content and self._is_reasoning:
            text, self._is_reasoning = text + "\n\n", False
        print(text + printable(part.content), end="", flush=True)

    def note(self, text: str) -> None:
        print(_dimmed(text), flush=True)

    async def watch(self, writing: _Writing) -> None:
        """Wait until a reply is written or Ctrl-C is pressed. Other keys go to the next prompt."""
        from prompt_toolkit.input.typeahead import store_typeahead
        from prompt_toolkit.keys import Keys

        keyboard, screen = self._session.input, self._session.output
        task = asyncio.create_task(writing)

        def read_keys() -> None:
            for press in keyboard.read_keys():
                if press.key == Keys.ControlC:
                    task.cancel()
                else:
                    store_typeahead(keyboard, [press])
            if keyboard.closed:
                task.cancel()

        screen.enable_bracketed_paste()  # Otherwise each line of a paste would be a message.
        screen.flush()
        try:
            with keyboard.attach(read_keys):
                await asyncio.wait([task])
        finally:
            screen.disable_bracketed_paste()
            screen.flush()
            self._is_reasoning = False
            print(flush=True)
        if not task.cancelled():
            task.result()


def _dimmed(text: str) -> str:
    return f"\x1b[2m{printable(text)}\x1b[0m"


@attrs.define
class _Conversation:
    llm: "core.LLM"
    console: _Terminal | _Pipe
    opening: _Turns
    sampling: dict[str, Any]
    template_args: dict[str, Any]
    turns: _Turns = attrs.field(factory=list)
    """The user's and the assistant's, in pairs."""

    def check_template(self) -> None:
        """Fail now if the template refuses the system message, instead of in every turn."""
        hello = [{"role": "user", "content": "Hello"}]
        if (tokens := len(self._tokens(hello))) >= self.llm.max_context:
            raise core.ArchfitError(
                f"a conversation starts with about {tokens} tokens, which leaves no room in the "
                f"context of {self.llm.max_context}: shorten --system, or raise --max-context"
            )
        if self.template_args:
            on, off = ({"enable_thinking": each} for each in (True, False))
            tokenize = self.llm.tokenize
            if tokenize(hello, template_args=on) == tokenize(hello, template_args=off):
                self.console.note("warning: this chat template ignores --think and --no-think")

    def run(self) -> None:
        failures = 0
        with self.console.messages() as messages:
            for text in messages:
                if (word := text.strip()) == "/exit":
                    break
                if word == "/clear":
                    self.turns = []
                    self.console.note("the conversation starts anew")
                elif re.fullmatch(r"/[a-z]+", word):
                    self.console.note(f"{word} is no command. {_HELP}")
                elif word:
                    try:
                        self._answer(text)
                    except core.ArchfitError as error:
                        self.llm.check_health()  # Without an engine, no later turn could work.
                        self.console.note(f"error: {error}. The conversation is as it was before")
                        failures += 1
        if failures and not self.console.is_interactive:
            raise core.ArchfitError(f"{failures} of the messages got no whole reply")

    def _answer(self, text: str) -> None:
        """Add the message and its reply to the conversation. An error leaves that unchanged."""
        turns = [*self.turns, {"role": "user", "content": text}]
        try:
            job = self._submit(turns)
        except core.PromptTooLong:
            kept = self._shortened(turns)
            job = self._submit(kept)
            self.console.note(
                f"the conversation has outgrown the context of {self.llm.max_context:,} tokens, so "
                f"its oldest {len(turns) - len(kept)} of {len(turns)} messages are left out"
            )
            turns = kept
        pieces: list[core.Completion] = []
        times: list[float] = []

        async def write_reply() -> None:
            async for piece in job:
                pieces.append(piece)
                times.append(time.perf_counter())
                self.console.write(piece.message)
                await asyncio.sleep(0)  # Keys are read even while the terminal lags behind.

        try:
            asyncio.run(self.console.watch(write_reply()))
        finally:
            job.cancel()
        if not pieces:
            self.console.note("stopped before the reply began, so the message is left out")
            return
        self.turns = [*turns, core.Message.join(piece.message for piece in pieces).to_dict()]
        if pieces[-1].finish_reason == "length":
            self.console.note("the reply was cut off by the end of the context (--max-context)")
        if self.console.is_interactive:
            self.console.note(self._summary(pieces[-1], times))

    def _submit(self, turns: _Turns) -> "core.Job":
        return self.llm.submit(self._tokens(turns), self.llm.max_context, **self.sampling)

    def _tokens(self, turns: _Turns) -> list[int]:
        return self.llm.tokenize(self.opening + turns, template_args=self.template_args)

    def _shortened(self, turns: _Turns) -> _Turns:
        """Drop the oldest pairs until half of the context is free, or no pair is left."""

        def leaves_half(start: int) -> bool:
            try:
                return len(self._tokens(turns[start:])) <= self.llm.max_context // 2
            except core.PromptTooLong:  # It has too many characters even to be tokenized.
                return False

        pairs = bisect.bisect_left(range(0, len(turns) - 1, 2), True, key=leaves_half)
        return turns[2 * pairs :]

    def _summary(self, last: "core.Completion", times: list[float]) -> str:
        tokens, seconds = len(times), times[-1] - times[0]
        facts = ["stopped"] * (last.finish_reason is None) + [
            f"{tokens:,} token{'s' * (tokens > 1)}"
        ]
        if seconds:
            facts.append(f"{(tokens - 1) / seconds:.1f} tokens/s")
        facts.append(f"context {last.prompt_tokens + tokens:,} of {self.llm.max_context:,}")
        return ", ".join(facts)
