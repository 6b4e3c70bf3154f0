"""Complete the command `[tune, run]`, which the SDK's BuiltinTrainer leaves to the controller."""

import re
from collections.abc import Sequence

from torchrelay.model.errors import InvalidJob

COMMAND = ["tune", "run"]
_RUNTIME_PATHS = ("output_dir", "tokenizer.path", "tokenizer.merges_file", "checkpointer.checkpoint_dir")


def recipe_arguments(
    runtime_name: str, runtime_command: Sequence[str], args: Sequence[str], *, nodes: int, ranks: int
) -> list[str]:
    """Return the recipe, its config and the runtime's paths, for a job with `ranks` in each of its pods."""
    if not (model := re.fullmatch(r"[^-]+-([^-]+)-([^-]+)", runtime_name)):
        raise InvalidJob(
            "spec.runtimeRef.name", "does not name a model for torchtune; use one like torchtune-llama3.2-1b"
        )
    settings = {key: value.strip().lower() for key, _, value in (word.partition("=") for word in args)}
    is_quantized = settings.get("model.quantize_base") == "true" and settings.get("model.use_dora") != "true"
    method = "qlora" if is_quantized else "lora" if "model.lora_attn_modules" in settings else "full"
    if nodes > 1 and method != "full":
        raise InvalidJob("spec.trainer.numNodes", "is above 1, and torchtune runs LoRA on one node; use 1")
    layout = "single_device" if nodes == ranks == 1 else "distributed"
    suffix = "_multinode" if nodes > 1 else "_single_device" if ranks == 1 else ""
    return [
        f"{'full' if method == 'full' else 'lora'}_finetune_{layout}",
        "--config",
        f"{model[1].replace('.', '_')}/{model[2].upper()}_{method}{suffix}",
        *(word for word in runtime_command if word.partition("=")[0] in _RUNTIME_PATHS),
    ]
