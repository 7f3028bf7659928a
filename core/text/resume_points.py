"""Where later prompts are likely to branch off from a chat's, read from its token ids."""

from collections.abc import Sequence

from core.text.thinking import opens_with_thought
from core.text.tokenizer import Tokenizer

_GENERATION_PROMPT_TOKENS = 32
"""The most that a template adds to open the reply, from its last marker on."""


def resume_points(prompt: Sequence[int], tokenizer: Tokenizer) -> tuple[int, ...]:
    """Return the starts of up to three turns, or nothing if the prompt is no chat's.

    - The second turn: other conversations share the system prompt before it.
    - The first reply that still has its thinking: templates drop that at the next user message.
    - The generation prompt: templates write it differently once the reply is history.
    """
    ending = range(len(prompt))[-_GENERATION_PROMPT_TOKENS:]
    last = max((i for i in ending if prompt[i] in tokenizer.markers), default=None)
    if last is None:
        return ()
    opener, role = prompt[last], prompt[last + 1 : last + 2]
    turns = [i for i, token in enumerate(prompt) if token == opener]
    replies = (i for i in turns if prompt[i + 1 : i + 2] == role)
    thinking = next((i for i in replies if opens_with_thought(prompt, i + 1, tokenizer)), last)
    return tuple(sorted({*turns[1:2], thinking, last}))
