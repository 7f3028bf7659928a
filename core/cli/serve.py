"""`archfit serve`."""

import contextlib
import json
import logging
import shlex
from typing import Annotated, Any

import typer

import core
from core.cli.commands import Model
from core.cli.followers import follow, is_follower
from core.cli.loading import load


def serve(
    model: Model,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 picks a free one.")] = 8000,
    api_key: Annotated[
        str | None, typer.Option(envvar="ARCHFIT_API_KEY", help="Guards all but /health.")
    ] = None,
    no_auth: Annotated[
        bool, typer.Option("--no-auth", help="Serve other machines without a key.")
    ] = False,
    allow_host: Annotated[
        list[str] | None,
        typer.Option(help="A further name for Host and Origin, such as a proxy's."),
    ] = None,
    served_model_name: Annotated[
        str | None, typer.Option(help="What clients are told. Default: MODEL.")
    ] = None,
    default_chat_template_kwargs: Annotated[
        str | None, typer.Option(help="The chat template's variables, as a JSON object.")
    ] = None,
    **keywords: Any,
) -> None:
    """Serve a model to clients of OpenAI's and Anthropic's protocols."""
    if is_follower(keywords):
        follow(model, keywords)
        return
    from core.server.access import Access, is_loopback, listen
    from core.server.process import ServerProcess, Settings

    if api_key is not None and not (api_key.isascii() and api_key.split() == [api_key]):
        raise core.ArchfitError("the API key must be ASCII without whitespace, and not empty")
    template_args = _json_object(default_chat_template_kwargs or "{}")
    logging.getLogger("archfit").setLevel(logging.INFO)
    listener = listen(host, port, may_be_public=bool(api_key) or no_auth)
    name, (address, port, *_) = served_model_name or model, listener.getsockname()
    access = Access(
        api_key=api_key,
        is_local=is_loopback(address),
        own_name=host,
        allowed_hosts=allow_host or [],
    )
    with (
        listener,
        ServerProcess(Settings(name, template_args, access)) as server,
        load(model, keywords) as llm,
    ):
        if template_args:  # A mistake in them would otherwise fail every request.
            llm.tokenize([{"role": "user", "content": "Hello"}], template_args=template_args)
        server.hand_over(listener)
        server.stop_on_signals()
        print(_banner(llm, name, address, port, has_key=bool(api_key)), flush=True)
        server.run(llm)


def _json_object(text: str) -> dict[str, Any]:
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(value := json.loads(text), dict):
            return value
    raise core.ArchfitError(f"--default-chat-template-kwargs takes a JSON object, not {text!r}")


def _banner(llm: core.LLM, name: str, address: str, port: int, has_key: bool) -> str:
    from core.selection.report import drafts_in_words
    from core.server.service import default_sampling

    url = _url(address, port)
    own_url = _url({"0.0.0.0": "127.0.0.1", "::": "::1"}.get(address, address), port)
    has_vocabulary = bool(llm.token_bytes(0))
    body: dict[str, object] = {"prompt": "Hello" if has_vocabulary else [0]}
    path = "completions"
    if llm.has_chat_template:
        path, body = "chat/completions", {"messages": [{"role": "user", "content": "Hello"}]}
    header = ' -H "Authorization: Bearer $ARCHFIT_API_KEY"' * has_key
    rows = {
        "serving": f"{name} on {llm.selection.device}",
        "address": f"{url}/v1 for OpenAI's clients, {url} for Anthropic's",
        "context": f"{llm.max_context:,} tokens",
        "sequences": f"{llm.selection.memory.max_batch} at a time",
        "sampling": ", ".join(f"{key} {value:g}" for key, value in default_sampling(llm).items()),
        "drafts": drafts_in_words(llm.selection.to_dict()["speculation"]),
        "tool calls": llm.tool_syntax if llm.has_chat_template else "none, without a chat template",
        "try": f"curl {own_url}/v1/{path}{header} -d {shlex.quote(json.dumps(body))}",
    }
    return "\n".join(f"{label:<12}{value}" for label, value in rows.items())


def _url(address: str, port: int) -> str:
    return f"http://[{address}]:{port}" if ":" in address else f"http://{address}:{port}"
