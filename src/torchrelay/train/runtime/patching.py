"""Temporarily monkeypatch another library's objects, where it has no hook."""

from __future__ import annotations

from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, Callable, Iterator


class Patches(ExitStack):
    """Changes to objects, which are undone when it closes."""

    def set(self, owner: object, **attributes: object) -> None:
        self.enter_context(replaced(owner, **attributes))

    def wrap(self, owner: object, **wrappers: Callable[..., Any]) -> None:
        """Replace methods. Each wrapper gets the original as its first argument."""
        self.set(owner, **{name: partial(each, getattr(owner, name)) for name, each in wrappers.items()})


@contextmanager
def replaced(owner: object, **attributes: object) -> Iterator[None]:
    """Set attributes of one object for the block."""
    own = vars(owner)
    before = {name: own[name] for name in attributes if name in own}
    own.update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            del own[name]
        own.update(before)
