"""`archfit chat` on a scripted model, through a pipe and through a terminal."""

import contextlib
import io
import os
import re
import select
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest

import core
from support.loop import assert_all_returned, held
from support.scripted import FAIL, saying, scripted
from support.templates import needs_templates

pytestmark = needs_templates

CONTEXT = 400
CTRL_C, CTRL_D, UP, LEFT, ALT_ENTER = "\x03", "\x04", "\x1b[A", "\x1b[D", "\x1b\r"


def answering(text):
    """The chat template has opened the reasoning, which this closes."""
    return saying(f"hm</think>{text}")


def pasted(text):
    return f"\x1b[200~{text}\x1b[201~"


@pytest.fixture(scope="module")
def loaded(chat_model):
    with scripted(chat_model), core.LLM(chat_model, device="cpu", max_context=CONTEXT) as llm:
        yield llm


@pytest.fixture
def llm(loaded, monkeypatch):
    """The command gets this one instead of loading its own, and its calls are recorded."""
    monkeypatch.setattr(core, "LLM", mock.Mock(return_value=contextlib.nullcontext(loaded)))
    with mock.patch.object(loaded, "submit", wraps=loaded.submit):
        yield loaded


@pytest.fixture
def piped(archfit, llm, monkeypatch):
    def run(lines, *options):
        data = "\n".join(lines).encode(errors="surrogateescape")
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data), "utf-8"))
        return archfit("chat", "a model", *options)

    return run


def last_chat(llm):
    """The roles and texts of the last prompt's finished turns."""
    prompt = llm.detokenize(llm.submit.call_args.args[0])
    return re.findall(r"<\|im_start\|>(\w+)\n(.*?)<\|im_end\|>", prompt, re.S)


def test_piped_lines_are_one_conversation_with_plain_replies(piped, llm):
    one, two = answering("One."), answering("Two\x1b.")
    status, out, err = piped([one, "", "/nope", two, "/exit", one], "--system", "Be brief.")
    assert (status, out) == (0, "One.\nTwo\x1b.\n")
    assert err.startswith("/nope is no command")
    turns = [("system", "Be brief."), ("user", one), ("assistant", "One."), ("user", two)]
    assert last_chat(llm) == turns
    assert core.LLM.call_args.kwargs["max_context"] == "auto"


def test_clear_keeps_only_the_system_message(piped, llm):
    piped([answering("a"), "/clear", answering("b")], "--system", "Be brief.")
    assert last_chat(llm) == [("system", "Be brief."), ("user", answering("b"))]


def test_options_go_over_the_checkpoints_sampling(piped, llm, monkeypatch):
    monkeypatch.setattr(type(llm), "sampling_defaults", {"top_k": 20, "top_p": 0.5})
    piped([answering("a")], "--top-p", 0.9, "--seed", 0)
    assert llm.submit.call_args.kwargs == {"temperature": 1, "top_k": 20, "top_p": 0.9, "seed": 0}
    assert llm.submit.call_args.args[1] == CONTEXT

    core.LLM.reset_mock()
    assert "top_p must be" in piped([], "--top-p", 2)[2]
    core.LLM.assert_not_called()


def test_no_think_reaches_the_template_or_is_said_to_be_ignored(piped, llm, monkeypatch):
    assert piped([saying("At once.")], "--no-think") == (0, "At once.\n", "")
    monkeypatch.setattr(llm, "tokenize", lambda *_, **__: [1])
    assert "ignores --think and --no-think" in piped([], "--no-think")[2]


@pytest.mark.parametrize("bad", [answering(FAIL), "\udcff", "x" * CONTEXT], ids=lambda t: t[0])
def test_a_failed_turn_leaves_the_conversation_as_it_was(piped, llm, bad):
    one, two = answering("One."), answering("Two.")
    status, out, err = piped([one, bad, two])
    assert (status, out.split()) == (2, ["One.", "Two."])
    assert "The conversation is as it was before\n" in err
    assert "1 of the messages got no whole reply" in err
    assert last_chat(llm) == [("user", one), ("assistant", "One."), ("user", two)]


def test_a_dead_engine_ends_the_program(piped, llm, monkeypatch):
    llm.submit.side_effect = error = core.ArchfitError("the device failed")
    monkeypatch.setattr(llm, "check_health", mock.Mock(side_effect=error))
    assert piped(["a", "b"]) == (2, "", "error: the device failed\n")


def test_the_oldest_turns_make_room_and_that_is_said(piped, llm):
    old, recent, new = "o" * 230 + answering("a"), answering("b"), "n" * 30 + answering("c")
    status, out, err = piped([old, recent, new], "--system", "S")
    assert (status, out) == (0, "a\nb\nc\n")
    assert f"context of {CONTEXT} tokens, so its oldest 2 of 5 messages are left out" in err
    assert last_chat(llm) == [("system", "S"), ("user", recent), ("assistant", "b"), ("user", new)]


def test_a_reply_that_fills_the_context_is_said_to_be_cut_off(piped):
    assert "cut off by the end of the context" in piped([answering("x" * 200)])[2]


def test_what_no_turn_could_survive_is_refused_at_the_start(piped, llm, monkeypatch):
    assert "shorten --system" in piped([], "--system", "x" * CONTEXT)[2]
    monkeypatch.setattr(type(llm), "has_chat_template", False)
    status, _, err = piped([])
    assert status == 2
    assert "a model has no chat template" in err


def test_a_later_rank_only_follows(piped, llm, monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setattr("signal.signal", mock.Mock())
    monkeypatch.setattr(llm, "follow", mock.Mock())
    assert piped([answering("a")], "--tensor-parallel-size", 2) == (0, "", "")
    llm.follow.assert_called_once()


class User:
    """Sits at the other end of a pseudo-terminal."""

    def __init__(self, descriptor):
        self._descriptor, self._unread = descriptor, b""

    def type(self, keys):
        os.write(self._descriptor, keys.encode())

    def read_until(self, text):
        while text.encode() not in self._unread:
            assert select.select([self._descriptor], [], [], 60)[0], self._unread
            self._unread += os.read(self._descriptor, 4096)
        before, found, self._unread = self._unread.partition(text.encode())
        return (before + found).decode()

    def read_reply(self):
        """Also wait for the next prompt."""
        return self.read_until(f" of {CONTEXT}\x1b[0m") + self.read_until(">>>")


@pytest.fixture
def in_a_terminal(archfit, llm, monkeypatch):
    """Runs the command on a pseudo-terminal, while a function of a `User` runs in a thread."""
    termios = pytest.importorskip("termios")
    from prompt_toolkit.application import create_app_session

    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("PROMPT_TOOLKIT_NO_CPR", "1")  # Nobody would report the cursor's position.

    def run(act):
        ours, theirs = os.openpty()
        settings, user = termios.tcgetattr(theirs), User(ours)

        def act_and_leave():
            try:
                user.read_until(">>>")
                act(user)
            except BaseException:
                user.type(f"{CTRL_C}\r/exit\r")
                raise
            user.type(CTRL_D)

        with (
            open(ours, "rb"),
            open(theirs) as keyboard,
            open(os.dup(theirs), "w") as screen,
            mock.patch.multiple(sys, stdin=keyboard, stdout=screen),
            create_app_session(),
            ThreadPoolExecutor(1) as thread,
        ):
            acting = thread.submit(act_and_leave)
            status, *_ = archfit("chat", "a model")
            acting.result()
            assert (status, termios.tcgetattr(theirs)) == (0, settings)

    return run


def test_a_terminal_edits_pastes_and_recalls(in_a_terminal, llm):
    first = answering("Hi\x1b[2J")
    edited = f"a\n  b\nc{first}"

    def act(user):
        user.type(f"dropped{CTRL_C}")
        user.read_until("dropped")
        user.read_until("\x1b[?2004h")  # The next prompt asks for pastes to be marked.
        user.type(pasted("a\r  b") + ALT_ENTER + first + LEFT * len(first) + "c\r")
        shown = user.read_reply()
        assert "\x1b[2mh\x1b[0m\x1b[2mm\x1b[0m\r\n\r\nHi\\u001b[2J" in shown
        used = len(llm.submit.call_args.args[0]) + 10
        assert re.search(rf"\x1b\[2m10 tokens, [\d.]+ tokens/s, context {used} of", shown)
        user.type(UP)
        user.read_until(first[:8])
        user.type("\r")
        user.read_reply()

    in_a_terminal(act)
    assert last_chat(llm) == [("user", edited), ("assistant", "Hi\x1b[2J"), ("user", edited)]


def test_ctrl_c_stops_a_reply_and_keeps_the_conversation(in_a_terminal, llm):
    long, short = answering("@" * 60), answering("Done.")
    before = llm.stats()["generated_tokens"]

    def act(user):
        with held(llm) as steps:
            user.type(f"{long}\r")
            steps.release(10)
            user.read_until("@")
            user.type(pasted("typed\rahead") + CTRL_C)
            assert "\x1b[2mstopped, " in user.read_reply()
        assert_all_returned(llm)
        assert llm.stats()["generated_tokens"] - before < 20
        user.type(f"{short}\r")
        user.read_reply()

    in_a_terminal(act)
    asked, (_, begun), last = last_chat(llm)
    assert (asked, last) == (("user", long), ("user", f"typed\nahead{short}"))
    assert re.fullmatch("@{1,10}", begun)
