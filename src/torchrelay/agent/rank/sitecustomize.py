"""Installs the hooks in every Python below the agent. The bundle has it in a directory on PYTHONPATH."""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import ModuleType

_SITE = __file__.rpartition("/")[0]
_BUNDLE = _SITE.rpartition("/")[0]


def _import(name: str) -> "ModuleType":
    usual_path = sys.path[:]
    # PYTHONPATH may name the project's directory, and a struct.py there is not ours to import.
    library = os.__file__.rpartition("/")[0]
    sys.path[:0] = [
        _SITE,
        _BUNDLE,
        library,
        *(entry for entry in usual_path if entry.endswith("lib-dynload")),
    ]
    try:
        __import__(name)
    finally:
        sys.path[:] = usual_path
    return sys.modules[name]


def _install_hooks() -> None:
    loaded = set(sys.modules)
    if os.environ.get("TORCHRELAY_SOURCES"):
        _import("torchrelay_sources").install(os.environ["TORCHRELAY_SOURCES"])
    if os.environ.get("GLOO_SOCKET_IFNAME") in ("lo", "lo0"):
        _import("torchrelay_loopback").install()
    if "TORCHRELAY_BOARD" in os.environ:
        _import("torchrelay.agent.rank.hooks").install(loaded)


def _run_next_sitecustomize() -> None:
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
    if sys.version_info[:2] >= (3, 8):  # noqa: UP036 (a wrapper may run any Python)
        _install_hooks()
    # Last, so that an installed torchrelay comes first, whole.
    sys.path.append(_BUNDLE)
    _run_next_sitecustomize()
