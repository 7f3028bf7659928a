"""A real model's sampled replies under varied schemas. `REPLIES_PER_SCHEMA=20` makes it 200."""

import json
import os

import jsonschema
import pytest

import core


def record(**properties):
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }


def list_of(items, least, most):
    return {"type": "array", "items": items, "minItems": least, "maxItems": most}


WORD = {"type": "string", "minLength": 1, "maxLength": 12}
TREE = record(name=WORD, children=list_of({"$ref": "#/$defs/tree"}, 0, 1))
SCHEMAS = {
    "a person": record(name=WORD, age={"type": "integer", "minimum": 0, "maximum": 120}),
    "some colours": list_of({"enum": ["red", "grün", "青", 'say "blue"']}, 2, 4),
    "a price": record(amount={"type": "number", "exclusiveMinimum": 0.5, "maximum": 99.5}),
    "a date": record(day={"type": "string", "format": "date"}, holiday={"type": "boolean"}),
    "a flight number": {"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3,4}$"},
    "a point": list_of(False, 2, 2) | {"prefixItems": [{"type": "integer"}, WORD]},
    "a pet": {"anyOf": [record(kind={"const": "cat"}), record(tricks=list_of(WORD, 1, 2))]},
    "a family tree": {"$defs": {"tree": TREE}, "$ref": "#/$defs/tree"},
    "a book": {
        "type": "object",
        "properties": {"title": WORD, "year": {"type": ["integer", "null"]}},
    },
    "a dozen or two": record(eggs={"type": "integer", "multipleOf": 12, "minimum": 12}),
}
REPLIES = int(os.environ.get("REPLIES_PER_SCHEMA", "1"))


@pytest.mark.hub
def test_every_reply_that_ends_by_itself_is_valid():
    with core.LLM("HuggingFaceTB/SmolLM2-135M-Instruct") as llm:
        jobs = [
            (
                schema,
                llm.submit(
                    [{"role": "user", "content": f"Give me {subject} as JSON."}],
                    64,
                    temperature=1.0,
                    seed=seed,
                    json_schema=schema,
                ),
            )
            for subject, schema in SCHEMAS.items()
            for seed in range(REPLIES)
        ]
        ended = [(schema, job.result()) for schema, job in jobs]
    ended = [(schema, reply.text) for schema, reply in ended if reply.finish_reason == "stop"]
    print(f"{len(ended)} of {len(jobs)} replies ended by themselves")
    assert len(ended) > len(jobs) / 2
    for schema, text in ended:
        jsonschema.validate(json.loads(text), schema, format_checker=jsonschema.FormatChecker())
