"""Where later prompts are likely to branch off from a chat's, read from its token ids."""

import re
from collections.abc import Iterator, Sequence

from core.text.thinking import start_of_turn
from core.text.tokenizer import Tokenizer

_GENERATION_PROMPT_TOKENS = 32
"""The most that a template adds to open the reply, from its last marker on."""

_ROLE_TOKENS = 6
_USERS_TURN = re.compile(rb"\[INST\]|<\|user\|>|<[^<>]+>user")


def resume_points(prompt: Sequence[int], tokenizer: Tokenizer) -> tuple[int, ...]:
    """Return the starts of up to three turns, or nothing if the prompt is no chat's.

    - The turn after the system prompt, or else the second: other conversations share all before it.
    - The first reply that still has its thinking: templates drop that at the next user message.
    - The generation prompt: templates write it differently once the reply is history.
    """
    ending = range(len(prompt))[-_GENERATION_PROMPT_TOKENS:]
    last = max((i for i in ending if prompt[i] in tokenizer.markers), default=None)
    if last is None:
        return ()
    markers = [i for i, token in enumerate(prompt) if token in tokenizer.markers]
    turns = [i for i in markers if prompt[i] == prompt[last]]
    asked = next((i for i in markers if _opens_users_turn(prompt, i, tokenizer)), 0)
    shared = [asked] if asked > 1 else turns[1:2]  # The first token may be one such as `<s>`.
    replies = _replies(prompt, turns, tokenizer)
    thinking = next((i for i in replies if _has_thinking(prompt, i, tokenizer)), last)
    return tuple(sorted({*shared, thinking, last}))


def _opens_users_turn(prompt: Sequence[int], marker: int, tokenizer: Tokenizer) -> bool:
    start = prompt[marker : marker + _ROLE_TOKENS]
    return bool(_USERS_TURN.match(b"".join(map(tokenizer.token_bytes, start))))


def _replies(prompt: Sequence[int], turns: list[int], tokenizer: Tokenizer) -> Iterator[int]:
    """The markers that may open a reply with thinking. No user can write a special token."""
    if (tag := tokenizer.special_ids.get(tokenizer.markup.opening[0])) is None:
        role = prompt[turns[-1] + 1 : turns[-1] + 2]
        yield from (i for i in turns if prompt[i + 1 : i + 2] == role)
        return
    marker = 0
    for i, token in enumerate(prompt):
        if token in tokenizer.markers:
            marker = i
        elif token == tag:
            yield marker


def _has_thinking(prompt: Sequence[int], marker: int, tokenizer: Tokenizer) -> bool:
    """Some templates leave the bare tags where they have dropped the thinking."""
    text, markup = start_of_turn(prompt, marker + 1, tokenizer), tokenizer.markup
    return text.startswith(markup.opener) and not text.startswith(markup.opener + markup.closer)
