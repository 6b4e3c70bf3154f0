"""Slow work that libraries put off until their first use, and that comes out the same in every process."""

from __future__ import annotations

import sys
from contextlib import suppress

# For a module that is loaded, those that will follow it.
_LATER_IMPORTS = {
    # On first use of an optimizer, of DistributedDataParallel, of a checkpoint.
    "torch": ("torch._dynamo", "torch.distributed.checkpoint"),
    # With the code of any model.
    "transformers.modeling_utils": ("transformers.generation.utils", "transformers.modeling_layers"),
}


def later_imports() -> list[str]:
    return [name for loaded, names in _LATER_IMPORTS.items() if loaded in sys.modules for name in names]


def fill_caches() -> None:
    """The first `from_pretrained` compiles a thousand patterns, which is half of a small model's restart."""
    if conversions := sys.modules.get("transformers.conversion_mapping"):
        with suppress(Exception):  # Another version may differ, and then only loses the time.
            conversions.get_checkpoint_conversion_mapping("")
