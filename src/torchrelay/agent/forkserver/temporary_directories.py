"""Give each fork its own `TemporaryDirectory` in place of one that an import made, as wandb's does.

A shared one would be removed by the first rank to exit.
"""

from __future__ import annotations

import tempfile
from contextlib import contextmanager
from typing import Any, Iterator
from weakref import WeakKeyDictionary

_unused: WeakKeyDictionary[Any, tuple[tuple[Any, ...], dict[str, Any]]] = WeakKeyDictionary()
"""Those whose path no import has asked for, with the arguments that made each."""


@contextmanager
def deferred() -> Iterator[None]:
    """Remove the directories that the block makes and never uses, for `create` to make again.

    One whose path was read stays, since a copy of the path could not be changed. The trial fork judges it.
    """
    kind: Any = tempfile.TemporaryDirectory
    initialize = kind.__init__

    def noting_initialize(directory: Any, *arguments: Any, **keywords: Any) -> None:
        initialize(directory, *arguments, **keywords)
        if type(directory) is kind:
            _unused[directory] = arguments, keywords

    def noting_look_up(directory: Any, name: str) -> Any:
        if name in ("name", "__dict__") and type(directory) is kind:
            _unused.pop(directory, None)
        return object.__getattribute__(directory, name)

    kind.__init__, kind.__getattribute__ = noting_initialize, noting_look_up
    try:
        yield
    finally:
        kind.__init__ = initialize
        del kind.__getattribute__
        for directory in list(_unused):
            directory.cleanup()


def create() -> None:
    """Make this fork's directories. Each object then names a new one, and removes it at exit."""
    for directory, (arguments, keywords) in list(_unused.items()):
        directory.__init__(*arguments, **keywords)
