"""The endpoints that generate nothing: the model's name, its tokenizer, health and metrics."""

import datetime
from typing import Annotated

import prometheus_client
from fastapi import APIRouter
from pydantic import Field
from starlette.responses import Response

from core.server.errors import ApiError
from core.server.protocols.body import Body, Items, Object
from core.server.protocols.chat_completions import ChatFields, Message
from core.server.service import Query, Service, ThisExchange
from core.server.wire import Json

router = APIRouter()


class TokenizeRequest(ChatFields):
    prompt: str | None = None
    messages: Items[Message] = Field(default_factory=list)


class DetokenizeRequest(Body):
    tokens: Annotated[list[int], Field(fail_fast=True)]


# These two wait for the LLM's process. FastAPI runs a plain function in threads of its own, so
# neither holds up the event loop, or queues behind the prompts that are being tokenized.
@router.get("/health")
@router.head("/health")
def health(exchange: ThisExchange) -> Response:
    exchange.service.require_healthy()
    return Json({"status": "ok"})


@router.get("/metrics")
def metrics(exchange: ThisExchange) -> Response:
    text = prometheus_client.generate_latest(exchange.service.metrics.registry)
    return Response(text, media_type=prometheus_client.CONTENT_TYPE_LATEST)


@router.get("/v1/models")
async def models(exchange: ThisExchange) -> Response:
    name = exchange.service.name
    page = {"has_more": False, "first_id": name, "last_id": name}
    return Json({"object": "list", "data": [_card(exchange.service)], **page})


@router.get("/v1/models/{name:path}")
async def model(name: str, exchange: ThisExchange) -> Response:
    if name != (served := exchange.service.name):
        raise ApiError(f"the model is {served!r}, not {name!r:.200}", 404, code="model_not_found")
    return Json(_card(exchange.service))


@router.post("/tokenize")
async def tokenize(body: TokenizeRequest, exchange: ThisExchange) -> Response:
    if (body.prompt is None) != bool(body.messages):
        raise ApiError("give either prompt or messages")
    tokens: list[int] = []
    if body.prompt != "":
        (tokens,) = await exchange.tokenize(
            Query(prompts=[body.prompt]) if body.prompt else body.query()
        )
    context = exchange.service.llm.max_context
    return Json({"count": len(tokens), "max_model_len": context, "tokens": tokens})


@router.post("/detokenize")
async def detokenize(body: DetokenizeRequest, exchange: ThisExchange) -> Response:
    return Json(
        {"prompt": await exchange.call(lambda: exchange.service.llm.detokenize(body.tokens))}
    )


def _card(service: Service) -> Object:
    """It has the fields of both OpenAI's and Anthropic's models, and vLLM's for the context."""
    started = datetime.datetime.fromtimestamp(service.started, datetime.UTC).isoformat()
    return {
        "id": service.name,
        "object": "model",
        "created": service.started,
        "owned_by": "archfit",
        "type": "model",
        "created_at": started,
        "display_name": service.name,
        "lifecycle": "active",
        **dict.fromkeys(["max_input_tokens", "max_model_len"], service.llm.max_context),
    }
