"""The real templates of gpt-oss, Gemma 4 and Mistral, whose tags are special tokens."""

import contextlib
import json

import pytest

from core import Message
from core.syntax.tools import tools_of
from core.text.chat import Conversation
from core.text.decoder import ReplyDecoder
from core.text.grammar import Grammars, grammar_of
from core.text.thinking import thought_after
from core.text.tool_calling import ToolCalling
from support.replies import WRITERS
from support.templates import template, write_chat_tokenizer
from support.tokenizers import allowed_tokens, ours

GPT_OSS, GEMMA, MISTRAL, NEMO = WRITERS
WIDTH = 288
USER = {"role": "user", "content": "ASK"}
TOOLS = [{"type": "function", "function": {"name": name, "description": ""}} for name in "fg"]
each_template = pytest.mark.parametrize("name", WRITERS)


class Model:
    """All that lies between a chat and a model's tokens."""

    def __init__(self, tokenizer):
        self.tokenizer, self.calling = tokenizer, ToolCalling(tokenizer, ())
        self.grammars = Grammars(tokenizer, WIDTH)
        self.tags = sorted({*tokenizer.markup.tags, *self.calling.syntax.tags})
        self.opening = self.prompt([USER], enable_thinking=True)
        self._byte_ids = {text: i for i, text in tokenizer.spellings().items()}

    def prompt(self, messages, tools=None, **variables):
        chat = self.calling.adapt(Conversation(messages, tools, variables))
        return self.tokenizer.encode_chat(chat, 10**6)

    def shown(self, *arguments, **variables):
        return self.tokenizer.decode(self.prompt(*arguments, **variables))

    def spelled(self, text):
        return [self._byte_ids[bytes([byte])] for byte in text.encode()]

    def read(self, reply, tools=TOOLS, prompt=None, reason="stop", stops=()):
        """Read a text or ids whole, token by token, and cut in two at every place."""
        ids = self.tokenizer.encode(reply) if isinstance(reply, str) else reply
        prompt, offered = prompt or self.opening, tools_of(tools)
        how = stops, thought_after(prompt, self.tokenizer), self.calling.syntax if tools else None

        def joined(*pieces):
            decoder = ReplyDecoder(self.tokenizer, prompt, *how, offered)
            parts = [decoder.add(piece, None)[1] for piece in pieces[:-1]]
            return Message.join([*parts, decoder.add(pieces[-1], reason)[1]])

        whole = joined(ids)
        assert joined(*([i] for i in ids), []) == whole
        for at in range(0, len(ids), 1 + len(ids) // 40):
            assert joined(ids[:at], ids[at:]) == whole
        return whole

    def matcher(self, tools=(), choice="auto", schema=None, prompt=None):
        grammar = self.calling.grammar(tools_of(tools), choice, grammar_of(schema, None))
        return self.grammars.matcher(grammar, prompt or self.opening)

    def allows(self, matcher, reply):
        """Whether the masks let the whole reply through, and let it end there."""
        for token in self.tokenizer.encode(reply) if isinstance(reply, str) else reply:
            if token not in allowed_tokens(self.grammars, [matcher], WIDTH)[0]:
                return False
            matcher.accept(token)
        return self.tokenizer.stop_tokens <= {*allowed_tokens(self.grammars, [matcher], WIDTH)[0]}

    def sampled(self, matcher, pick):
        """Any reply that the grammar allows. Tags and punctuation are favoured, so that it ends."""
        reply, favoured = [], {*self.spelled('"]},'), *self.tokenizer.info.added}
        while not matcher.is_complete:
            (allowed,) = allowed_tokens(self.grammars, [matcher], WIDTH)
            (token,) = pick.choices(allowed, [30 if i in favoured else 1 for i in allowed])
            if token in self.tokenizer.stop_tokens:
                break
            matcher.accept(token)
            reply.append(token)
            assert matcher.error is None
        return reply


def loader(tmp_path_factory):
    """The body of a fixture that gives each template's `Model`."""
    loaded = {}
    with contextlib.ExitStack() as stack:

        def model(name, tags="special", text=None):
            if (name, tags) not in loaded:
                folder = tmp_path_factory.mktemp("markup")
                tokenizer = ours(write_chat_tokenizer(folder, text or template(name), tags))
                loaded[name, tags] = Model(stack.enter_context(contextlib.closing(tokenizer)))
                stack.callback(loaded[name, tags].grammars.close)
            return loaded[name, tags]

        yield model


def parts(message):
    assert all(call.is_complete for call in message.tool_calls)
    calls = [(call.name, json.loads(call.arguments)) for call in message.tool_calls]
    return message.reasoning, message.content, calls


def call_of(name, **arguments):
    return {"type": "function", "function": {"name": name, "arguments": arguments}}
