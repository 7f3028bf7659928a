"""A checkpoint's files."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

from core.checkpoint.files import NO_GGUF, is_present, parse_object, read_whole
from core.checkpoint.header import Entry, read_header
from core.errors import ArchfitError

ADAPTER = "adapter_config.json"


class Repository:
    """A checkpoint in a local folder."""

    def __init__(self, name: str, folder: Path) -> None:
        self.name, self.folder = name, folder

    def find(self, name: str) -> Path | None:
        path = self.folder / name
        return path if is_present(path) else None

    def lacks(self, what: str) -> ArchfitError:
        return ArchfitError(f"{self.name} has no {what}")

    def header(self, name: str) -> list[Entry] | None:
        """The tensors in a safetensors file, if there is one. It is not downloaded for this."""
        path = self.folder / name
        return read_header(path) if path.is_file() else None

    def tensor_keys(self, name: str) -> list[str]:
        return [entry.key for entry in self.header(name) or ()]

    def read_json(self, name: str, unique_keys: bool = False) -> dict[str, Any] | None:
        path = self.find(name)
        return None if path is None else parse_object(read_whole(path), str(path), unique_keys)


def adapter_refusal(model: str) -> ArchfitError:
    return ArchfitError(
        f"{model} has a LoRA or other adapter ({ADAPTER}), which is not applied. Merge it with "
        "peft: AutoPeftModelForCausalLM.from_pretrained(MODEL).merge_and_unload()"
        ".save_pretrained(NEW_FOLDER), and copy the tokenizer's files there. If the weights have "
        f"it merged already, load them from a folder without {ADAPTER}"
    )


def no_config(model: str, files: Collection[str]) -> ArchfitError:
    """The error for a missing config.json. It recognizes a LoRA adapter and GGUF files."""
    if ADAPTER in files:
        return adapter_refusal(model)
    gguf = min((name for name in files if name.lower().endswith(".gguf")), default=None)
    return ArchfitError(f"{model} has no config.json" + f"; it has {gguf}, {NO_GGUF}" * bool(gguf))
