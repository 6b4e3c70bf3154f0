"""Libraries that read their rank as they are imported, and how a fork puts that right."""

from __future__ import annotations

import os
import sys

# Each keeps the variable's value in `rank_zero_only.rank`.
_REFRESHED = {
    "torchmetrics.utilities.prints": "LOCAL_RANK",
    "lightning.fabric.utilities.rank_zero": "RANK",
    "lightning_fabric.utilities.rank_zero": "RANK",
}


def is_harmless(reader: str) -> bool:
    return reader in _REFRESHED


def refresh() -> None:
    for name, variable in _REFRESHED.items():
        if module := sys.modules.get(name):
            module.rank_zero_only.rank = int(os.environ[variable])
