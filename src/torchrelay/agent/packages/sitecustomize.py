"""A `sitecustomize` that puts the installed packages after the standard library and before the image's.

PYTHONPATH alone would let them hide the standard library, and would not run their .pth files.
"""

import os
import site
import sys

_SITE = os.path.dirname(__file__)  # noqa: PTH120 (every Python's start would pay for pathlib)


def _add_packages() -> None:
    library = "{}/environment/lib/python{}.{}/site-packages".format(
        _SITE.rpartition("/")[0], *sys.version_info
    )
    usual = sys.path[:]
    if library in usual or not os.path.isdir(library):  # noqa: PTH112
        return
    sys.path.append(library)
    # The one that is left out only shows the image's packages to pip.
    for name in sorted(os.listdir(library)):  # noqa: PTH208
        if name.endswith(".pth") and not name.startswith("~"):
            site.addpackage(library, name, None)
    images = (at for at, entry in enumerate(usual) if entry.endswith(("site-packages", "dist-packages")))
    at = next(images, len(usual))
    sys.path[:] = [*usual[:at], *(entry for entry in sys.path if entry not in usual), *usual[at:]]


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
    _add_packages()
    _run_next_sitecustomize()
