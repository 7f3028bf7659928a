"""The prefix cache as the server's clients see it. It is on by default."""

import secrets

import pytest

from support.scripted import saying
from support.templates import needs_templates

pytestmark = needs_templates

TEXT = "A long question. " * 10 + saying("Yes.")
CHAT = [{"role": "user", "content": TEXT}]


def openai_counts(usage):
    return usage["prompt_tokens"], usage["prompt_tokens_details"]["cached_tokens"]


def responses_counts(usage):
    return usage["input_tokens"], usage["input_tokens_details"]["cached_tokens"]


def anthropic_counts(usage):
    cached = usage["cache_read_input_tokens"]
    return usage["input_tokens"] + cached, cached


PROTOCOLS = {
    "/v1/completions": ({"prompt": TEXT}, openai_counts),
    "/v1/chat/completions": ({"messages": CHAT}, openai_counts),
    "/v1/responses": ({"input": TEXT}, responses_counts),
    "/v1/messages": ({"messages": CHAT, "max_tokens": 99}, anthropic_counts),
}


def counts(server, path, **fields):
    """The prompt's tokens, and the cached ones among them."""
    body, read = PROTOCOLS[path]
    status, reply = server.call(path, body | fields)
    assert status == 200
    if fields.get("stream"):
        events = [each.get("response", each) for each in reply if each != "[DONE]"]
        reply = [event for event in events if event.get("usage")][-1]
    return read(reply["usage"])


@pytest.mark.parametrize("path", PROTOCOLS)
def test_usage_and_metrics_count_the_cached_tokens_of_each_salt(server, path):
    ours, theirs = secrets.token_hex(), secrets.token_hex()
    streamed = {"stream": True, "stream_options": {"include_usage": True}}
    before = server.metric("vllm:prefix_cache_hits_total")
    length, cached = counts(server, path, cache_salt=ours)
    hit = (length - 1) // 16 * 16
    assert cached == 0
    assert counts(server, path, cache_salt=ours) == (length, hit)
    assert counts(server, path, cache_salt=ours, **streamed) == (length, hit)
    assert counts(server, path, cache_salt=theirs) == (length, 0)
    assert server.metric("vllm:prefix_cache_hits_total") - before == 2 * hit


def test_n_replies_compute_their_prompt_once(server):
    before = server.metric("vllm:prompt_tokens_cached_total")
    length, cached = counts(server, "/v1/completions", n=4, cache_salt=secrets.token_hex())
    assert cached == 0
    assert server.metric("vllm:prompt_tokens_cached_total") - before == 3 * (
        (length - 1) // 16 * 16
    )


def test_claude_codes_billing_block_does_not_end_the_match(server):
    salt, found = secrets.token_hex(), []
    for nonce in ("1f3a9", "77c02"):
        texts = [f"x-anthropic-billing-header: cc_version=2.1; cch={nonce};", "Be brief."]
        system = [{"type": "text", "text": text} for text in texts]
        found.append(counts(server, "/v1/messages", system=system, cache_salt=salt))
    length, _ = counts(server, "/v1/messages", system="Be brief.")
    assert found == [(length, 0), (length, (length - 1) // 16 * 16)]


@pytest.mark.parametrize("between", [" ", "\n", "\n\n"])
def test_what_follows_the_billing_header_stays(server, between):
    system = f"x-anthropic-billing-header: cc_version=2.1; cch=1f3a9;{between}Be brief; a=b."
    found, plain = (counts(server, "/v1/messages", system=s) for s in (system, "Be brief; a=b."))
    assert found[0] == plain[0]


@pytest.mark.parametrize("salt", ["", 7])
def test_a_bad_salt_is_refused(server, salt):
    status, reply = server.call("/v1/completions", {"prompt": "a", "cache_salt": salt})
    assert status == 400
    assert "cache_salt" in reply["error"]["message"]
