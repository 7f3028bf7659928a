"""What a checkpoint calls a transformers model's tensors and modules."""

import re
from typing import Any

from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import Concatenate, MergeModulelist, WeightConverter

from core.checkpoint.header import FLOATS
from core.checkpoint.quantization.names import PREFIX
from core.checkpoint.tensors import CheckpointTensors
from core.errors import ArchfitError
from core.integrations.transformers.experts import BANKS


class Names:
    """Maps a model's names to the checkpoint's, by the family's own renaming rules.

    A name that is not stored maps to itself, so that an error can show it.
    """

    def __init__(self, model: Any, tensors: CheckpointTensors) -> None:
        """Tensors that the family ignores are dropped from `tensors`."""
        self._base, self._entries = f"{model.base_model_prefix}.", tensors.entries
        self._tensors: dict[str, str] = {}
        rules = get_model_conversion_mapping(model)
        ignored = model._keys_to_ignore_on_load_unexpected or ()
        wanted = set(map(self._bare, model.state_dict()))
        for stored, entry in list(self._entries.items()):
            key = _renamed(entry.key, rules)
            if self._bare(key) not in wanted and any(re.search(each, key) for each in ignored):
                del self._entries[stored]
            else:
                self._tensors[self._bare(key)] = stored
        self._modules = {
            _owner(name): _owner(stored)
            for name, stored in self._tensors.items()
            if not name.endswith(".bias")
        }

    def tensor(self, name: str) -> str:
        return self._tensors.get(self._bare(name), self._bare(name))

    def is_stored(self, tensor: str) -> bool:
        return self._bare(tensor) in self._tensors

    def module(self, name: str) -> str | None:
        """The module's stored name, or None if it has no stored weight, as with a tied head."""
        return self._modules.get(self._bare(name))

    def is_quantized(self, module: str) -> bool:
        """Judge by the stored tensors, as writers leave routers unquantized without saying so."""
        weight = self._entries.get(self.tensor(f"{module}.weight"))
        return self.module(module) is not None and (weight is None or weight.dtype not in FLOATS)

    def _bare(self, name: str) -> str:
        return PREFIX.sub("", name.removeprefix(self._base))


def _renamed(key: str, rules: list[Any]) -> str:
    for rule in rules:
        renamed, match = rule.rename_source_key(key)
        if not isinstance(rule, WeightConverter):
            key = renamed
        elif match and not _stacks_experts(rule, renamed):
            raise ArchfitError(
                f"transformers rearranges {key} as it loads it, which archfit cannot; "
                "use from_pretrained, and then apply"
            )
    return key


def _stacks_experts(rule: Any, target: str) -> bool:
    only_joins = all(isinstance(step, MergeModulelist | Concatenate) for step in rule.operations)
    return only_joins and any(f"experts.{bank}" in target for bank in BANKS.values())


def _owner(tensor: str) -> str:
    return tensor.rpartition(".")[0]
