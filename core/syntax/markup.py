"""How a reply sets its reasoning apart from its answer. The chat template tells which way."""

import enum

import attrs

START, END = "<|start|>", "<|end|>"
CHANNEL, CONSTRAIN, MESSAGE = "<|channel|>", "<|constrain|>", "<|message|>"


class Thought(enum.Enum):
    """What a prompt leaves to come before the answer."""

    NONE = enum.auto()
    OPTIONAL = enum.auto()
    BEGUN = enum.auto()


@attrs.frozen(kw_only=True)
class Markup:
    """In a sequence such as `opening`, each piece is one of the `tags` or a plain word."""

    opening: tuple[str, ...]
    closer: str
    inner_tags: tuple[str, ...]
    """The tags that stand within a turn."""

    outer_tags: tuple[str, ...] = ()
    """The tags that stand between turns, of which one reply may have several."""

    ends: tuple[str, ...] = ()
    """The tokens that end a reply. Not every checkpoint's config lists them all."""

    is_exact: bool = False
    """Whether tags that are special tokens count only as those, and then anywhere in a reply.

    Models do spell out `<think>` and `[THINK]`, if that is how their prompt had them.
    """

    next_turn: tuple[str, ...] = ()
    """What follows the closer, if the thinking is a turn of its own."""

    answer_header: tuple[str, ...] = ()
    """What precedes an answer that is no call."""

    efforts: tuple[str, ...] | None = None
    """The levels of reasoning effort that the model knows, if its template would take any word."""

    @property
    def opener(self) -> str:
        return "".join(self.opening)

    @property
    def tags(self) -> tuple[str, ...]:
        return self.inner_tags + self.outer_tags


def _pair(opener: str, closer: str) -> Markup:
    return Markup(opening=(opener,), closer=closer, inner_tags=(opener, closer))


THINK_TAGS = _pair("<think>", "</think>")
THINK_BRACKETS = _pair("[THINK]", "[/THINK]")
THOUGHT_CHANNEL = Markup(
    opening=("<|channel>", "thought"),
    closer="<channel|>",
    inner_tags=("<|channel>", "<channel|>"),
    ends=("<turn|>", "<|tool_response>"),
    is_exact=True,
)
HARMONY_CHANNELS = Markup(
    opening=(CHANNEL, "analysis", MESSAGE),
    closer=END,
    inner_tags=(CHANNEL, CONSTRAIN, MESSAGE),
    outer_tags=(START, END),
    ends=("<|return|>", "<|call|>"),
    is_exact=True,
    next_turn=(START, "assistant"),
    answer_header=(CHANNEL, "final", MESSAGE),
    efforts=("low", "medium", "high"),
)


def markup_of(chat_template: str) -> Markup:
    """A template that has no other markup's tags gets `<think>`, which a prompt may still open."""
    for markup in (HARMONY_CHANNELS, THOUGHT_CHANNEL, THINK_BRACKETS):
        if markup.opening[0] in chat_template and markup.closer in chat_template:
            return markup
    return THINK_TAGS
