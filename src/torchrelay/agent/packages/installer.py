"""`PYTHON installer.py REQUIREMENTS`: install what this Python lacks, into this file's directory.

pip runs in a new virtual environment that also sees all of this Python's packages. It then counts those as
installed, which `--target` would not, and never removes one, which `--prefix` would.
"""

from __future__ import annotations

import os
import subprocess
import sys
import venv
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

_REDIRECTIONS = ("PIP_TARGET", "PIP_PREFIX", "PIP_ROOT", "PIP_IGNORE_INSTALLED", "PIP_FORCE_REINSTALL")


def install(requirements: str, directory: Path) -> int:
    home = directory / "environment"
    venv.create(home, symlinks=True)
    python = str(home / "bin" / "python")
    library = home / "lib" / "python{}.{}".format(*sys.version_info) / "site-packages"
    own = [entry for entry in sys.path if entry and Path(entry).resolve() != directory]
    library.mkdir(parents=True, exist_ok=True)
    (library / "~image.pth").write_text("".join(f"{entry}\n" for entry in [*own, *_spare_pip()]))

    (directory / "tmp").mkdir()
    environment = {name: value for name, value in os.environ.items() if name not in _REDIRECTIONS}
    environment.update(TMPDIR=str(directory / "tmp"), PIP_ROOT_USER_ACTION="ignore")
    flags = ["--no-user", "--no-input", "--disable-pip-version-check", "--no-warn-script-location"]
    flags += ["--progress-bar=off", "--requirement", requirements]
    if not os.access(environment.get("HOME", ""), os.W_OK):
        environment["HOME"] = str(directory / "tmp")
    torch = _pin_of_torch()
    if torch:
        (directory / "constraints.txt").write_text(f"{torch}\n")
        flags += ["--constraint", str(directory / "constraints.txt")]

    programs = set((home / "bin").iterdir())
    code = subprocess.call([python, "-m", "pip", "install", *flags], env=environment)
    if code and torch:
        print(f"torchrelay: in case the file needs another torch: the installed {torch} is never replaced")
    # Only the packages' own programs, so that `python` stays the image's.
    (directory / "bin").mkdir()
    for program in set((home / "bin").iterdir()) - programs:
        (directory / "bin" / program.name).symlink_to(program)
    return code


def _spare_pip() -> list[Path]:
    """Return ensurepip's wheel if pip is missing, as it is in an environment that uv created."""
    if find_spec("pip"):
        return []
    bootstrap = find_spec("ensurepip")
    wheels = list(Path(bootstrap.origin or "").parent.glob("_bundled/pip-*.whl")) if bootstrap else []
    if not wheels:
        sys.exit(f"ERROR: {sys.executable} has no pip; use an image that has it")
    return wheels[:1]


def _pin_of_torch() -> str:
    """Return a constraint for the installed torch.

    Another takes gigabytes, and may not fit the image's CUDA.
    """
    try:
        return f"torch=={metadata.version('torch')}"
    except metadata.PackageNotFoundError:
        return ""


if __name__ == "__main__":
    sys.exit(install(sys.argv[1], Path(__file__).resolve().parent))
