"""What a hybrid model computes again in real conversations, with Qwen3.5's own template."""

from itertools import takewhile

import pytest

import core
from core.text.resume_points import resume_points
from support.models import write_checkpoint
from support.scripted import saying, scripted
from support.server import WEATHER, xml_call
from support.templates import needs_templates, template, write_chat_tokenizer

pytestmark = needs_templates

MOST_RECOMPUTED = 64
TOOLS = [{"type": "function", "function": WEATHER}]
SYSTEM = {"role": "system", "content": "Answer in whole sentences, and never guess. " * 6}
ANSWER = "It will be sunny in the morning, and rain a little towards the evening."
each_thinking = pytest.mark.parametrize("thinks", [True, False], ids=["thinking", "not thinking"])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Its tokens are single bytes, so a turn's markup is longer than with the real vocabulary."""
    folder = tmp_path_factory.mktemp("hybrid chat")
    sizes = {"vocab_size": 288, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2}
    layers = {"layer_types": ["linear_attention", "full_attention"], "linear_num_value_heads": 2}
    write_checkpoint("qwen3_5_text", folder, max_position_embeddings=8192, **sizes, **layers)
    return write_chat_tokenizer(folder, template("qwen3_5_think"))


@pytest.fixture(scope="module")
def loaded(folder):
    """One sequence at a time has the fewest snapshots that a plan wants: three."""
    settings = {"device": "cpu", "max_context": 8192, "max_batch": 1, "prefix_cache": True}
    with scripted(folder), core.LLM(folder, **settings) as llm:
        assert llm.selection.memory.snapshots == 3
        yield llm


@pytest.fixture
def llm(loaded):
    loaded._loop.engine.scheduler.cache.forget_prefixes()
    return loaded


def common(ours, theirs):
    return sum(takewhile(bool, (a == b for a, b in zip(ours, theirs, strict=False))))


class Client:
    """Holds a conversation, and notes how much of each prompt was old and yet computed."""

    def __init__(self, llm, thinks, returns_reasoning=True, system=SYSTEM, tools=None, salt=None):
        self.llm, self.thinks, self.returns_reasoning = llm, thinks, returns_reasoning
        self.keywords = {"tools": tools, "template_args": {"enable_thinking": thinks}}
        self.messages, self.earlier, self.recomputed, self.salt = [system], [], [], salt

    def send(self, role, reply, words=""):
        thought = "Let me think about that for a while, one step after another.\n</think>\n\n"
        content = words + saying(thought * self.thinks + reply)
        self.messages.append({"role": role, "content": content})
        prompt = self.llm.tokenize(self.messages, **self.keywords)
        tools = self.keywords["tools"]
        found = self.llm.submit(prompt, 400, tools=tools, cache_salt=self.salt).result()
        old = max((common(prompt, e) for e in self.earlier), default=0)
        self.recomputed.append(old - found.cached_tokens)
        self.earlier.append(prompt + found.token_ids)
        message = found.message
        turn = {"role": "assistant", "content": message.content}
        if message.reasoning and self.returns_reasoning:
            turn["reasoning_content"] = message.reasoning
        if message.tool_calls:
            functions = [{"name": c.name, "arguments": c.arguments} for c in message.tool_calls]
            turn["tool_calls"] = [{"type": "function", "function": f} for f in functions]
        self.messages.append(turn)
        return found


@each_thinking
def test_a_chat(llm, thinks):
    client = Client(llm, thinks)
    for length in (0, 5, 40, 11):
        assert client.send("user", ANSWER, "And? " * length).message.content == ANSWER
    assert max(client.recomputed) <= MOST_RECOMPUTED


@pytest.mark.parametrize(
    ("thinks", "returns_reasoning"), [(True, True), (True, False), (False, False)]
)
def test_tool_loops_that_are_longer_than_there_are_snapshots(llm, thinks, returns_reasoning):
    """Each new user message rewrites the whole loop before it."""
    client = Client(llm, thinks, returns_reasoning, tools=TOOLS)
    for steps in (4, 1):
        for step in range(steps):
            call = xml_call("weather", city=f"City {step}", days=2)
            assert client.send("tool" if step else "user", call).message.tool_calls
        client.send("tool", ANSWER)
    client.send("user", ANSWER)
    assert max(client.recomputed) <= MOST_RECOMPUTED


def test_as_many_tool_loops_in_turns_as_there_are_sequences(folder):
    """Each needs four slots, so a snapshot that is superseded has to be the first to go."""
    settings = {"device": "cpu", "max_context": 4096, "max_batch": 4, "prefix_cache": True}
    with scripted(folder), core.LLM(folder, **settings) as llm:
        clients = [Client(llm, thinks=True, tools=TOOLS, salt=salt) for salt in "abcd"]
        call, question = xml_call("weather", city="Oslo"), "What is the weather like? " * 5
        for role, reply in [("user", call), ("tool", call), ("tool", ANSWER), ("user", ANSWER)]:
            for client in clients:
                client.send(role, reply, question)
    assert max(count for client in clients for count in client.recomputed) <= MOST_RECOMPUTED


@each_thinking
def test_a_shared_system_prompt_is_found_by_every_later_conversation(llm, thinks):
    first = Client(llm, thinks)
    for _ in range(5):
        first.send("user", ANSWER)
    system = common(first.earlier[0], llm.tokenize([SYSTEM, {"role": "user", "content": ""}]))
    for words in ("What is", "What if", "Why"):
        found = Client(llm, thinks).send("user", ANSWER, words)
        assert system - found.cached_tokens <= MOST_RECOMPUTED


def test_a_system_prompt_that_ends_differently_is_shared_from_the_third_request_on(llm):
    shared, hits = len(llm.tokenize(SYSTEM["content"])), []
    for name in ("Ann", "Anna", "Bo", "Cy"):
        own = SYSTEM | {"content": SYSTEM["content"] + f"You are talking to {name}. " * 5}
        hits.append(Client(llm, True, system=own).send("user", ANSWER).cached_tokens)
    assert hits[:2] == [0, 0]
    assert all(shared - hit <= MOST_RECOMPUTED for hit in hits[2:])


def test_the_resume_points_are_the_starts_of_turns(llm):
    client = Client(llm, thinks=True, tools=TOOLS)
    client.send("user", ANSWER, "First")
    client.send("user", xml_call("weather", city="Oslo"), "Second")
    prompt = llm.tokenize([*client.messages, {"role": "tool", "content": "Rain"}], tools=TOOLS)
    second, thinking, last = (
        llm.detokenize(prompt[i:]) for i in resume_points(prompt, llm._tokenizer)
    )
    assert second.startswith("<|im_start|>user\nFirst")
    assert thinking.startswith("<|im_start|>assistant\n<think>\nLet me")
    assert last == "<|im_start|>assistant\n<think>\n"
    assert resume_points(llm.tokenize("No chat. " * 9), llm._tokenizer) == ()


def test_a_windowed_model_keeps_its_window_after_the_system_prompt(tmp_path):
    """A long prompt passes between two chats, and takes every page that is not kept."""
    sizes = {"vocab_size": 288, "hidden_size": 32, "intermediate_size": 32, "sliding_window": 40}
    write_checkpoint("mistral", tmp_path, max_position_embeddings=8192, **sizes)
    write_chat_tokenizer(tmp_path, template("qwen3"))
    first, second = ([SYSTEM, {"role": "user", "content": word * 200}] for word in ("a", "b"))
    settings = {"max_context": 8192, "max_step_tokens": 64, "max_batch": 1, "prefix_cache": True}
    with core.LLM(tmp_path, device="cpu", **settings) as llm:
        llm.generate([first], 1)
        llm.generate([[7] * 2000], 1)
        shared = common(llm.tokenize(first), llm.tokenize(second))
        assert shared - llm.generate([second], 1)[0].cached_tokens <= MOST_RECOMPUTED < shared
