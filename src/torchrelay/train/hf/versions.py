"""Refuses a version of transformers that the callback cannot work with."""

from __future__ import annotations

import transformers

from torchrelay.train.errors import SessionError

TESTED_VERSIONS = "4.57 to 5.27"


def require_names(owner: object, *names: str) -> None:
    """Refuse a version of transformers that lacks one of them. To replace it would silently do nothing."""
    for name in names:
        if not hasattr(owner, name):
            raise unsupported(f"{getattr(owner, '__name__', type(owner).__name__)} has no {name}")


def unsupported(reason: str) -> SessionError:
    return SessionError(
        f"RelayCallback cannot work with this Trainer on transformers {transformers.__version__}, as "
        f"{reason}: use the training loop of transformers {TESTED_VERSIONS}"
    )
