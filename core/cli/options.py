"""The options that every command with a selection shares: `select_backends`' keywords."""

import functools
import inspect
import re
from collections.abc import Callable, Collection, Mapping
from decimal import Decimal
from typing import Annotated, Any, NamedTuple

import typer

from core.errors import ArchfitError
from core.selection.select import select_backends

_OPTIONS: dict[str, tuple[Any, str]] = {
    "revision": (str | None, "A branch, tag or commit of a hub model. Default: main."),
    "device": (
        str | None,
        "cpu, cuda:N, a profile, a device file, or rehearse:PROFILE. Default: the GPU, if any.",
    ),
    "dtype": (str | None, "float32, bfloat16 or float16."),
    "max_batch": (int | None, "Sequences at a time. Default: as many as fit, up to 32."),
    "max_context": (
        str | None,
        "Tokens in one sequence, or auto for as many as memory allows. "
        "Default: 4096, or the model's limit.",
    ),
    "max_step_tokens": (
        str,
        "Tokens in one step, or auto for as many as memory allows. Longer prompts are split.",
    ),
    "prefix_cache": (bool, "Keep what prompts computed, for later ones that begin alike."),
    "kv_dtype": (str | None, "fp8 holds the KV cache in 8 bits. Default: the model's dtype."),
    "speculation": (str, "Draft tokens, to verify several in a step: off, auto, mtp or ngram."),
    "draft_tokens": (int | None, "Drafts in a step, 1 to 7. With --speculation auto, the most."),
    "memory_limit": (str | None, "The most device memory to take, such as 11GiB or 90%."),
    "cuda_graphs": (bool | None, "Insist on CUDA graphs, or do without. Default: if possible."),
    "verify": (str, "Try winners first: auto (if untested on this card), always or never."),
    "moe_backend": (str, "Experts on the device (fused), on the host (offload), or auto."),
    "moe_pool": (str | None, "Device memory for offloaded experts. Default: most of the rest."),
    "force": (list[str] | None, "OP=NAME, a plugin or backend for one operation; or NAME for all."),
    "options": (list[str] | None, "PLUGIN.NAME=VALUE. `archfit plugins` lists them."),
    "tuning": (str, "Tune missing plans (read-write), refuse to run without (frozen), or off."),
    "tensor_parallel": (int, "Split the model among this many ranks. torchrun starts them."),
}
_FLAGS = {"options": "--option"}  # The flag is repeated for each option.

Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]


class _Alias(NamedTuple):
    """vLLM's name for one of the options above."""

    keyword: str
    kind: Any
    text: str
    convert: Callable[[Any], Any]
    has_no: bool = False
    """Whether it is a switch that also has a `--no-` form."""


def _parse_vllm_count(flag: str, text: str) -> int:
    """Read a number as vLLM does: 32k is 32,000, 32K is 32,768, and only the k takes decimals."""
    if not (match := re.fullmatch(r"(\d+)([KM]?)|(\d+(?:\.\d+)?)([km])", text)):
        raise ArchfitError(f"{flag} takes a number of tokens such as 8192 or 32K, not {text!r}")
    return int(Decimal(match[1] or match[3]) * _VLLM_UNITS[match[4] or match[2]])


def _parse_vllm_context(text: str) -> int | str:
    return "auto" if text in ("auto", "-1") else _parse_vllm_count("--max-model-len", text)


def _as_percentage(fraction: float) -> str:
    if not 0 < fraction <= 1:
        raise ArchfitError(
            f"--gpu-memory-utilization must be above 0 and at most 1, not {fraction}"
        )
    return f"{(100 * Decimal(str(fraction))).normalize():f}%"


def _parse_vllm_kv_dtype(text: str) -> str | None:
    if text not in ("auto", "fp8", "fp8_e4m3"):
        raise ArchfitError(f"--kv-cache-dtype takes auto, fp8 or fp8_e4m3, not {text!r}")
    return None if text == "auto" else "fp8"


_VLLM_UNITS = {"": 1, "k": 10**3, "m": 10**6, "K": 2**10, "M": 2**20}
_VLLM_DTYPES = {"auto": None, "half": "float16", "float": "float32"}
_VLLM_NAMES = {
    "max_model_len": _Alias(
        "max_context",
        str,
        "--max-context. 32k is 32,000, 32K is 32,768, and -1 is auto.",
        _parse_vllm_context,
    ),
    "max_num_seqs": _Alias("max_batch", int, "--max-batch.", int),
    "max_num_batched_tokens": _Alias(
        "max_step_tokens",
        str,
        "--max-step-tokens.",
        functools.partial(_parse_vllm_count, "--max-num-batched-tokens"),
    ),
    "enable_prefix_caching": _Alias("prefix_cache", bool, "--prefix-cache.", bool, has_no=True),
    "kv_cache_dtype": _Alias("kv_dtype", str, "--kv-dtype.", _parse_vllm_kv_dtype),
    "tensor_parallel_size": _Alias("tensor_parallel", int, "--tensor-parallel.", int),
    "enforce_eager": _Alias("cuda_graphs", bool, "--no-cuda-graphs.", lambda _: False),
    "gpu_memory_utilization": _Alias(
        "memory_limit", float, "--memory-limit, as a fraction: 0.9 is 90%.", _as_percentage
    ),
}


def with_selection_options(
    command: Callable[..., None],
    without: Collection[str] = (),
    *,
    defaults: Mapping[str, Any] | None = None,
    vllm_names: bool = False,
) -> Callable[..., None]:
    """Show a command's `**keywords` to typer as the options above.

    They have the API's defaults, except for those in `defaults`. With `vllm_names`, the command
    also takes vLLM's names for them, and still gets only `select_backends`' keywords.
    """
    names = [name for name in _OPTIONS if name not in without]
    if unknown := set(defaults or ()) - set(names):
        raise TypeError(f"{command.__name__} has no selection option {min(unknown)}")
    aliases = [name for name, alias in _VLLM_NAMES.items() if vllm_names and alias.keyword in names]
    *own, _keywords = inspect.signature(command).parameters.values()
    parameters = [
        *own,
        _keyword("typer_context", typer.Context, None),
        *(_option(name, defaults or {}, vllm_names) for name in names),
        *map(_alias_option, aliases),
    ]

    @functools.wraps(command)
    def run(typer_context: typer.Context, **arguments: Any) -> None:
        arguments["force"] = _parse_force(arguments["force"])
        arguments["options"] = _parse_options(arguments["options"])
        for name in ("max_context", "max_step_tokens"):
            arguments[name] = _parse_tokens(name, arguments[name])
        if vllm_names and arguments.get("dtype") in _VLLM_DTYPES:
            arguments["dtype"] = _VLLM_DTYPES[arguments["dtype"]]
        for name in aliases:
            _apply_alias(name, arguments, typer_context)
        if arguments["max_context"] is None:
            del arguments["max_context"]
        command(**arguments)

    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run


def given_flags(keywords: Mapping[str, Any]) -> list[str]:
    """Return the flags of a command's `**keywords` that are not at their defaults."""
    api = inspect.signature(select_backends).parameters
    given = (name for name, value in keywords.items() if value not in (api[name].default, {}))
    return [_flag(name) for name in given]


def _flag(name: str) -> str:
    return _FLAGS.get(name, f"--{name.replace('_', '-')}")


def _keyword(name: str, annotation: Any, default: Any) -> inspect.Parameter:
    kind = inspect.Parameter.KEYWORD_ONLY
    return inspect.Parameter(name, kind, default=default, annotation=annotation)


def _option(name: str, defaults: Mapping[str, Any], vllm_names: bool) -> inspect.Parameter:
    kind, text = _OPTIONS[name]
    if name in defaults:  # typer shows this default, so the text must not name another.
        default, text = defaults[name], text.partition(" Default: ")[0]
    elif name == "max_context":  # typer would make it a plain number, which counts as asked for.
        default = None
    else:
        default = inspect.signature(select_backends).parameters[name].default
    if name == "dtype" and vllm_names:
        text += " vLLM's auto, half and float work too."
    flags = [_FLAGS[name]] if name in _FLAGS else []
    option = typer.Option(*flags, help=text, rich_help_panel="Selection")
    return _keyword(name, Annotated[kind, option], default)


def _alias_option(name: str) -> inspect.Parameter:
    alias = _VLLM_NAMES[name]
    flags = _flag(name) + f"/{_flag(f'no_{name}')}" * alias.has_no
    option = typer.Option(flags, help=alias.text, rich_help_panel="vLLM's names")
    return _keyword(name, Annotated[alias.kind | None, option], None)


def _apply_alias(name: str, arguments: dict[str, Any], context: typer.Context) -> None:
    """Move the value of one of vLLM's names to our keyword, unless the user gave that another."""
    alias, given = _VLLM_NAMES[name], arguments.pop(name)
    if given is None:
        return
    value, ours = alias.convert(given), arguments[alias.keyword]
    source = context.get_parameter_source(alias.keyword)
    if source is not None and source.name == "COMMANDLINE" and ours != value:
        both = f"{_as_typed(name, given)} and {_as_typed(alias.keyword, ours)}"
        raise ArchfitError(f"{both} contradict each other; give only one of them")
    arguments[alias.keyword] = value


def _as_typed(name: str, value: object) -> str:
    if isinstance(value, bool):
        return _flag(name if value else f"no_{name}")
    return f"{_flag(name)} {value}"


def _parse_tokens(name: str, text: str | None) -> int | str | None:
    if text is None or text == "auto":
        return text
    try:
        return int(text)
    except ValueError:
        raise ArchfitError(f"{_flag(name)} takes a number or auto, not {text!r}") from None


def _parse_options(items: list[str] | None) -> dict[str, dict[str, str]]:
    options: dict[str, dict[str, str]] = {}
    for item in items or ():
        if not (match := re.fullmatch(r"([^=]+)\.(\w+)=(.*)", item)):
            raise ArchfitError(f"--option takes PLUGIN.NAME=VALUE, not {item!r}")
        plugin, name, value = match.groups()
        if options.setdefault(plugin, {}).setdefault(name, value) != value:
            raise ArchfitError(f"--option gives {plugin}.{name} two values")
    return options


def _parse_force(items: list[str] | None) -> dict[str, str] | str | None:
    if not items:
        return None
    if all("=" in item for item in items):
        return dict(item.split("=", 1) for item in items)
    if len(items) > 1:
        raise ArchfitError("--force takes either one NAME, or OP=NAME once for each operation")
    return items[0]
