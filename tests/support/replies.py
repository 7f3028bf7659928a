"""Replies as gpt-oss, Gemma 4 and Mistral's models write them, without their end tokens."""

import json

NEXT_MESSAGE = "<|end|><|start|>assistant"
QUOTE = '<|"|>'


def harmony(reasoning, content, calls=()):
    messages = [f"<|channel|>analysis<|message|>{reasoning}"] * bool(reasoning)
    if content:
        messages.append(f"<|channel|>{'commentary' if calls else 'final'}<|message|>{content}")
    for name, arguments in calls:
        header = f"<|channel|>commentary to=functions.{name} <|constrain|>json<|message|>"
        messages.append(header + json.dumps(arguments))
    return NEXT_MESSAGE.join(messages)


def gemma_value(value):
    if isinstance(value, str):
        return QUOTE + value + QUOTE
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{gemma_value(value[key])}" for key in sorted(value)) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(gemma_value, value)) + "]"
    return json.dumps(value)


def gemma4(reasoning, content, calls=()):
    thought = f"<|channel>thought\n{reasoning}\n<channel|>" * bool(reasoning)
    written = (f"<|tool_call>call:{name}{gemma_value(given)}<tool_call|>" for name, given in calls)
    return thought + content + "".join(written)


def mistral(reasoning, content, calls=()):
    written = (f"[TOOL_CALLS]{name}[ARGS]{json.dumps(given)}" for name, given in calls)
    return f"[THINK]{reasoning}[/THINK]" * bool(reasoning) + content + "".join(written)


def mistral_list(reasoning, content, calls=()):
    """These models do not think."""
    listed = [{"name": name, "arguments": given, "id": "a1b2c3d4e"} for name, given in calls]
    return content + f"[TOOL_CALLS] {json.dumps(listed)}" * bool(calls)


WRITERS = {
    "gptoss": harmony,
    "gemma4_v10": gemma4,
    "mistral_medium_3_5_v2": mistral,
    "mistral_nemo": mistral_list,
}
"""By the name of a real template."""
