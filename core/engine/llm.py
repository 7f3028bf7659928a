"""`LLM`: prompts in, completions out."""

import atexit
import contextlib
import inspect
import os
import socket
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from typing import Any, Self, TypeVar, Unpack, cast

import attrs
from torch import Tensor

from core.checkpoint.hub import retry_after_squash
from core.engine.feed import Feed, Progress
from core.engine.job import Completion, Job
from core.engine.loading import load_engine
from core.engine.lockstep import LockstepLoop
from core.engine.loop import Loop, Prepared
from core.engine.progress import wait_with_progress
from core.engine.prompts import Prompt, PromptReader, as_list, checked_ids, only_one
from core.engine.remote.channel import Greeting
from core.engine.remote.host import Host
from core.engine.sampling_params import Keywords, SamplingParams, checkpoint_defaults, require_known
from core.engine.submission import SequenceFactory, Submission
from core.errors import ArchfitError, require_count
from core.ranks import Ranks, needs_process_group
from core.selection.select import select_backends
from core.syntax.tools import tools_of
from core.text.conversation import Tools
from core.text.grammar import grammar_of
from core.text.resume_points import resume_points
from core.text.thinking import thought_after
from core.text.tokenizer import Tokenizer
from core.text.tool_calling import ToolCalling, ToolChoice

_PER_RANK_ARGUMENTS = ("device", "memory_limit")
_LONE = "the prompt"
_Outcome = TypeVar("_Outcome", Completion, Progress)


class LLM:
    """A checkpoint running on the backends that `select_backends(model, **keywords)` chooses.

    Any thread may call it, and all their prompts share one batch. With `tensor_parallel`, it is one
    rank's part: every rank makes the same calls, and gets the same results.
    """

    def __init__(self, model: str | os.PathLike[str], **keywords: Any) -> None:
        size = require_count("tensor_parallel", keywords.get("tensor_parallel", 1))
        if "tensor_parallel" not in keywords or not needs_process_group(size):
            retry_after_squash(self._load)(model, keywords)
            return
        ranks = Ranks(size, keywords.get("device"))
        with ranks.closing_on_error():
            ranks.require_same("LLM()", _common_arguments(model, keywords))
            self._load(model, keywords | {"device": ranks.device, "tensor_parallel": ranks})
        atexit.register(self.close)  # NCCL cannot shut down while CUDA graphs still use it.

    def _load(self, model: str | os.PathLike[str], keywords: dict[str, Any]) -> None:
        self.selection = select_backends(model, **keywords)
        if self.selection.model is None:
            raise ArchfitError("an LLM needs a model: a folder or a hub id")
        self._model = self.selection.model
        with contextlib.ExitStack() as on_failure:
            self._tokenizer = Tokenizer(self._model.repository)
            on_failure.callback(self._tokenizer.close)
            engine = load_engine(self.selection, self._model)
            on_failure.callback(engine.close)
            self._tokenizer.wait()
            self._calling = ToolCalling(self._tokenizer, self._model.tool_syntaxes)
            self._sequences = SequenceFactory(self._model, self._tokenizer)
            ranks = self.selection.ranks
            self._loop = LockstepLoop(engine, ranks, self._sequences) if ranks else Loop(engine)
            on_failure.pop_all()
        weakref.finalize(self, self._loop.stop)  # This also runs when the interpreter exits.

    @property
    def has_chat_template(self) -> bool:
        """Whether chat messages can be a prompt."""
        return bool(self._tokenizer.chat_template)

    @property
    def max_context(self) -> int:
        """The most tokens that a prompt and its reply can have together."""
        return self._model.max_context

    @property
    def tool_syntax(self) -> str:
        """The name of the syntax in which tool calls are read."""
        return self._calling.syntax.name

    @property
    def sampling_defaults(self) -> dict[str, Any]:
        """The checkpoint's own sampling settings, as keywords of `generate`."""
        return checkpoint_defaults(self._model.repository)

    def generate(
        self,
        prompts: Iterable[Prompt] | Prompt,
        max_new_tokens: int = 128,
        **keywords: Unpack[Keywords],
    ) -> list[Completion]:
        """A completion for each prompt, in order. Nothing runs unless every prompt is valid.

        docs/generation.md explains the keywords.
        """

        def prepare() -> Prepared:
            named = {f"prompt {i}": prompt for i, prompt in enumerate(as_list(prompts))}
            feeds = list(self._feeds(named, max_new_tokens=max_new_tokens, **keywords))
            tokens = [feed.submission.tokens for feed in feeds]
            return feeds, {"prompts": tokens, **(_settings(feeds[0]) if feeds else {})}

        ranks = self.selection.ranks
        with self._loop.collective("generate", prepare) as feeds:
            wait_with_progress(feeds, is_shown=ranks is None or ranks.rank == 0)
        return [_uncancelled(self._job(feed).result()) for feed in feeds]

    def stream(
        self, prompt: Prompt, max_new_tokens: int = 128, **keywords: Unpack[Keywords]
    ) -> Generator[Completion]:
        """One prompt's completion, token by token. Closing or dropping it cancels the rest."""

        def prepare() -> Prepared:
            feed = self._lone_feed(prompt, max_new_tokens, keywords)
            return [feed], {"prompt": feed.submission.tokens, **_settings(feed)}

        def pieces() -> Generator[Completion | None]:
            with self._loop.collective("stream", prepare) as (feed,):
                yield None
                yield from map(_uncancelled, self._job(feed))

        # Run it to its first yield, so that bad input is refused now, and closing it cancels.
        next(stream := pieces())
        return cast(Generator[Completion], stream)

    def submit(
        self, prompt: Prompt, max_new_tokens: int = 128, **keywords: Unpack[Keywords]
    ) -> Job:
        """Start on one prompt, with the keywords of `generate`, and return at once."""
        feed = self._lone_feed(prompt, max_new_tokens, keywords)
        self._loop.submit(feed)
        return self._job(feed)

    def logits(
        self,
        prompt: Prompt,
        *,
        tools: Tools | None = None,
        template_args: Mapping[str, Any] | None = None,
    ) -> Tensor:
        """The logits after each of the prompt's tokens: float32 [tokens, vocabulary] on the CPU."""

        def prepare() -> Prepared:
            tokens = self._reader(tools, template_args).tokens(only_one(prompt), 0, _LONE)
            submission = Submission(_LONE, tokens)
            return [Feed(submission, self._sequences(submission))], {"prompt": tokens}

        with self._loop.collective("logits", prepare) as (feed,):
            feed.wait()
        feed.raise_if_failed()
        _uncancelled(feed.progress)
        return cast(Tensor, feed.sequence.logits)

    def tokenize(
        self,
        prompt: Prompt,
        *,
        tools: Tools | None = None,
        template_args: Mapping[str, Any] | None = None,
    ) -> list[int]:
        """The token ids that `generate` would use for the prompt. They need not fit the context."""
        self._loop.require_running()
        return self._reader(tools, template_args).tokens(only_one(prompt), None, _LONE)

    def detokenize(self, token_ids: Iterable[int]) -> str:
        """The text of the ids, with their special tokens."""
        self._loop.require_running()
        return self._tokenizer.decode(checked_ids(token_ids, self._model.vocabulary, "the list"))

    def token_bytes(self, token_id: int) -> bytes:
        """What one token stands for, which may be only a part of a character."""
        (token,) = checked_ids([token_id], self._model.vocabulary, "the call")
        return self._tokenizer.token_bytes(token)

    def check_health(self) -> None:
        """Raise the cause, if the engine has ended and can take no more prompts."""
        self._loop.require_running()

    def stats(self) -> dict[str, int]:
        """The sequences that are running and waiting now, and the totals since loading."""
        return self._loop.stats()

    def host(self, connection: socket.socket) -> None:
        """Answer the `RemoteLLM` at the other end of a socket pair, until that closes."""
        self._loop.require_running()
        methods: dict[str, Callable[..., object]] = {
            "submit": self._lone_feed,
            "tokenize": self.tokenize,
            "detokenize": self.detokenize,
            "check_health": self.check_health,
            "stats": self.stats,
            "join_in_worker": self._tokenizer.join_in_worker,
        }
        greeting = Greeting(
            self.max_context,
            self._model.vocabulary,
            self.sampling_defaults,
            self._tokenizer.info,
            self._calling.syntax,
        )
        Host(connection, self._loop, methods).run(greeting)

    def follow(self) -> None:
        """On a rank after the first: take part in rank 0's jobs, until that closes its LLM."""
        self._loop.follow()

    def close(self) -> None:
        """Fail unfinished jobs, and give the memory of weights and caches back, on the host too."""
        if self._loop.is_forked:  # All of it is the parent's.
            return
        try:
            self._loop.stop()
            self._loop.engine.close()
        finally:
            self._sequences.close()
            self._tokenizer.close()
            if self.selection.ranks:
                atexit.unregister(self.close)
                self.selection.ranks.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _feeds(
        self,
        prompts: Mapping[str, Prompt],
        *,
        tools: Tools | None = None,
        tool_choice: ToolChoice = "auto",
        template_args: Mapping[str, Any] | None = None,
        json_schema: Any = None,
        regex: str | None = None,
        **keywords: Any,
    ) -> Iterator[Feed]:
        """Check prompts, which are keyed by what errors call them, and their keywords."""
        require_known(keywords)
        reader = self._reader(None if tool_choice == "none" else tools, template_args)
        offered = tools_of(reader.tools or ())
        grammar = self._calling.grammar(offered, tool_choice, grammar_of(json_schema, regex))
        params = self._sequences.apply_checkpoint(SamplingParams(**keywords), grammar)
        needs_points = self.selection.prefix_cache and self._model.forgets
        for name, prompt in prompts.items():
            tokens = reader.tokens(prompt, 1, name)
            thought = thought_after(tokens, self._tokenizer)
            points = resume_points(tokens, self._tokenizer) if needs_points else ()
            submission = Submission(name, tokens, params, grammar, thought, offered, points)
            yield Feed(submission, self._sequences(submission))

    def _reader(self, tools: Tools | None, template_args: Mapping[str, Any] | None) -> PromptReader:
        return PromptReader(self._tokenizer, self._model, self._calling, tools, template_args)

    def _lone_feed(self, prompt: Prompt, max_new_tokens: int, keywords: Keywords) -> Feed:
        self._loop.require_running()
        (feed,) = self._feeds({_LONE: only_one(prompt)}, max_new_tokens=max_new_tokens, **keywords)
        return feed

    def _job(self, feed: Feed) -> Job:
        return Job(feed, self._loop, self._tokenizer, self._calling.syntax, owner=self)


def _common_arguments(model: object, keywords: dict[str, Any]) -> dict[str, object]:
    """Return the arguments that must be the same on every rank."""
    call = inspect.signature(select_backends).bind(str(model), **keywords)
    call.apply_defaults()
    return {
        key: _plain(value)
        for key, value in call.arguments.items()
        if key not in _PER_RANK_ARGUMENTS
    }


def _plain(value: object) -> object:
    """Turn mappings into dicts, since not every kind of mapping can be sent to another rank."""
    return {k: _plain(v) for k, v in value.items()} if isinstance(value, Mapping) else value


def _settings(feed: Feed) -> dict[str, object]:
    params, grammar = feed.submission.params, feed.submission.grammar
    assert params is not None
    return {**attrs.asdict(params, recurse=False), "grammar": grammar}


def _uncancelled(outcome: _Outcome) -> _Outcome:
    """Only rank 0 can have cancelled a call for which this caller is still waiting."""
    if outcome.finish_reason == "cancelled":
        raise ArchfitError("rank 0 has abandoned this call")
    return outcome
