"""What a training changes outside a PEFT model's adapters, which are all that the Trainer saves of it."""

from __future__ import annotations

from itertools import chain
from pathlib import Path
from typing import Any

import torch

from torchrelay.train.errors import SessionError

_FILE = "torchrelay_base_model.pt"


class BaseModelState:
    """Parameters that the script has unfrozen, and running statistics such as BatchNorm's."""

    def __init__(self, trainer: Any) -> None:
        self._model, self._is_saver = trainer.model, trainer.args.should_save
        # DeepSpeed's own checkpoint has every trained parameter and every buffer.
        self._adapters = {} if trainer.is_deepspeed_enabled else getattr(self._model, "peft_config", {})
        self._is_sharded = trainer.is_fsdp_enabled
        self._names: set[str] = set()
        """They stay when a parameter is frozen again."""
        self._changing()

    def write(self, draft: Path) -> None:
        if (tensors := self._changing()) and self._is_saver:
            torch.save({name: each.detach() for name, each in tensors.items()}, draft / _FILE)

    def restore(self, checkpoint: Path) -> None:
        if (checkpoint / _FILE).exists():
            saved = torch.load(checkpoint / _FILE, "cpu", weights_only=True)
            for name, tensor in chain(self._model.named_parameters(), self._model.named_buffers()):
                if name in saved:
                    tensor.detach().copy_(saved[name])
            self._names.update(saved)

    def _changing(self) -> dict[str, torch.Tensor]:
        if not self._adapters:
            return {}
        tensors = {
            name: buffer
            for path, module in self._model.named_modules()
            if getattr(module, "track_running_stats", False)
            for name, buffer in module.named_buffers(path, recurse=False)
        }
        for name, parameter in self._model.named_parameters():
            if (parameter.requires_grad or name in self._names) and not self._is_saved_by_peft(name):
                if self._is_sharded:
                    raise SessionError(
                        f"under FSDP only PEFT's adapters are saved, and the training changes {name}: "
                        "add its module to modules_to_save, or freeze it"
                    )
                tensors[name] = parameter
        self._names.update(tensors)
        return tensors

    def _is_saved_by_peft(self, name: str) -> bool:
        parts, biases = name.split("."), {getattr(each, "bias", "") for each in self._adapters.values()}
        has_bias = "all" in biases or ("lora_only" in biases and "base_layer" in parts)
        return not self._adapters.keys().isdisjoint(parts) or (parts[-1] == "bias" and has_bias)
