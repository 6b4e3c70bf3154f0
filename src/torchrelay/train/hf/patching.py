"""Replaces parts of a Trainer for a while. It has no event before its loader is built or around a save."""

from __future__ import annotations

from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, Callable, Iterator

import transformers

from torchrelay.train.errors import SessionError

TESTED_VERSIONS = "4.57 to 5.27"


class Patches(ExitStack):
    """Changes to objects, which are undone when it closes."""

    def set(self, owner: object, **attributes: object) -> None:
        self.enter_context(replaced(owner, **attributes))

    def wrap(self, owner: object, **wrappers: Callable[..., Any]) -> None:
        """Replace methods. Each wrapper gets the original as its first argument."""
        self.set(owner, **{name: partial(each, getattr(owner, name)) for name, each in wrappers.items()})


@contextmanager
def replaced(owner: object, **attributes: object) -> Iterator[None]:
    own = vars(owner)
    before = {name: own[name] for name in attributes if name in own}
    own.update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            del own[name]
        own.update(before)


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
