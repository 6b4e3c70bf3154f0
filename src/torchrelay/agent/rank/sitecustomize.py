"""Every Python below the agent runs this first: the bundle holds it in a folder that is on PYTHONPATH."""

import os
import sys

_SITE = __file__.rpartition("/")[0]
_BUNDLE = _SITE.rpartition("/")[0]


def _watch_this_rank() -> None:
    usual_path, loaded = sys.path[:], set(sys.modules)
    # PYTHONPATH may name the project's folder, and a struct.py there is not ours to import.
    library = os.__file__.rpartition("/")[0]
    sys.path[:0] = [_BUNDLE, library, *(entry for entry in usual_path if entry.endswith("lib-dynload"))]
    try:
        from torchrelay.agent.rank.cold import watch
    finally:
        sys.path[:] = usual_path
    watch(loaded)


def _run_the_hidden_sitecustomize() -> None:
    this_module = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ImportError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, this_module)


if __name__ == "sitecustomize":
    sys.path[:] = [entry for entry in sys.path if entry != _SITE]
    if "TORCHRELAY_BOARD" in os.environ and sys.version_info[:2] >= (3, 8):
        _watch_this_rank()
    # Last, so that an installed torchrelay comes first, whole.
    sys.path.append(_BUNDLE)
    _run_the_hidden_sitecustomize()
