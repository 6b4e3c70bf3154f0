"""The paths in a folder that may be shipped: what git does not ignore, less what never leaves the machine."""

import os
import re
import shutil
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from torchrelay.model.errors import TorchrelayError

PATIENCE_SECONDS = 15

_LS_FILES = ("ls-files", "-z", "--cached", "--others", "--exclude-standard", "--exclude=__pycache__")
# A hook or an alias sets these for its own repository, and they would misdirect git in a nested one.
_REPOSITORY_VARIABLES = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_COMMON_DIR")
_CREDENTIALS = re.compile(
    r"\.env([._-].*)?|.*\.env|\.envrc|[._]netrc|\.git-credentials|\.(pypirc|npmrc|pgpass|s3cfg|boto|vault-token)"
    r"|\.(ssh|kube|aws|azure|docker|gnupg|kaggle|huggingface)|id_(rsa|dsa|ecdsa|ed25519)|kubeconfig"
    r"|kaggle\.json|application_default_credentials\.json"
)


def is_never_shipped(name: str) -> bool:
    """For a file or a folder, at any depth. Case is ignored, as some disks ignore it."""
    name = name.lower()
    return name in (".git", "__pycache__") or bool(_CREDENTIALS.fullmatch(name))


class Listing:
    def __init__(self, root: Path) -> None:
        self.root = root
        self.warnings: list[str] = []
        self._deadline = time.monotonic() + PATIENCE_SECONDS
        self._entered = {"": True}

    def paths(self) -> list[str]:
        """Sorted, relative, and none a folder. One that git tracks may no longer exist."""
        if self.root in (Path("/"), Path(os.path.realpath(os.path.expanduser("~")))):  # noqa: PTH111 (Path's may raise)
            raise TorchrelayError(
                f"{self.root} is your home or the root folder, and all of it would be shipped; "
                "run from the project's own folder"
            )
        paths = set(self._from_git("") if shutil.which("git") else self._walk(""))
        secret = tuple(self._linked_credentials())
        return sorted(path for path in paths if not f"{path}/".startswith(secret))

    def _linked_credentials(self) -> Iterator[str]:
        """What links such as `.env` lead to, each with a final slash. Git may well ignore the link itself."""
        for folder in (folder for folder, is_entered in self._entered.items() if is_entered):
            with suppress(OSError), os.scandir(self.root / folder) as entries:
                for entry in entries:
                    if entry.is_symlink() and is_never_shipped(entry.name):
                        yield os.path.relpath(os.path.realpath(entry), self.root) + "/"

    def _from_git(self, folder: str) -> Iterator[str]:
        for entry in self._ls_files(self.root / folder):
            self._seconds_left()
            path = f"{folder}/{entry}".strip("/")
            parent, _, name = path.rpartition("/")
            if is_never_shipped(name) or name == "." or not self._enters(parent):
                continue
            if not _is_folder(f"{self.root}/{path}"):
                yield path
            elif self._enters(path) and os.path.lexists(self.root / path / ".git"):
                yield from self._from_git(
                    path
                )  # Of a submodule or a nested repository git lists the name only.

    def _walk(self, folder: str) -> Iterator[str]:
        self._seconds_left()
        try:
            names = [each.name for each in (self.root / folder).iterdir()]
        except OSError as error:
            self.warnings.append(f"could not open directory {folder!r}: {error.strerror}")
            return
        if {".git", ".gitignore"} & set(names):
            raise TorchrelayError(
                f"without git, what it ignores in {self.root / folder} would be shipped too; install git"
            )
        for name in names:
            path = f"{folder}/{name}".lstrip("/")
            if _is_folder(f"{self.root}/{path}"):
                yield from self._walk(path) if self._enters(path) else ()
            elif not is_never_shipped(name):
                yield path

    def _enters(self, folder: str) -> bool:
        """Not a link either: git still lists the files of a tracked folder that one has replaced."""
        if folder not in self._entered:
            parent, _, name = folder.rpartition("/")
            path = f"{self.root}/{folder}"
            self._entered[folder] = (
                self._enters(parent)
                and not is_never_shipped(name)
                and _is_folder(path)
                and not any(os.path.lexists(f"{path}/{mark}") for mark in ("pyvenv.cfg", "conda-meta"))
            )
        return self._entered[folder]

    def _ls_files(self, folder: Path) -> list[str]:
        done = self._git(folder, *_LS_FILES)
        if done.returncode and b"not a git repository" in done.stderr:
            # With an empty repository elsewhere, git reads the folder's .gitignore files all the same.
            with tempfile.TemporaryDirectory(prefix="torchrelay-") as empty:
                self._git(Path(empty), "init", "--quiet", "--bare", "--template=")
                done = self._git(folder, f"--git-dir={empty}", "--work-tree=.", *_LS_FILES)
        said = done.stderr.decode(errors="replace").splitlines()
        if done.returncode:
            cause = said[0] if said else f"exit {done.returncode}"
            raise TorchrelayError(
                f"git cannot list the files to ship ({cause}); mend what 'git status' says in {folder}"
            )
        self.warnings += [line.removeprefix("warning: ") for line in said]
        return [os.fsdecode(entry) for entry in done.stdout.split(b"\0") if entry]

    def _git(self, folder: Path, *arguments: str) -> "subprocess.CompletedProcess[bytes]":
        env = {name: value for name, value in os.environ.items() if name not in _REPOSITORY_VARIABLES}
        try:
            return subprocess.run(
                ["git", "-c", "core.fsmonitor=", *arguments],  # A repository's settings start no program.
                cwd=folder,
                env=env | {"LC_ALL": "C"},
                stdin=subprocess.DEVNULL,
                capture_output=True,
                timeout=self._seconds_left(),
            )
        except subprocess.TimeoutExpired:
            raise self._too_slow() from None

    def _seconds_left(self) -> float:
        left = self._deadline - time.monotonic()
        if left <= 0:
            raise self._too_slow()
        return left

    def _too_slow(self) -> TorchrelayError:
        return TorchrelayError(
            f"{self.root} is too large to ship: listing it took over {PATIENCE_SECONDS} s; "
            "run from the project's own folder, and name its data in .gitignore"
        )


def _is_folder(path: str) -> bool:
    return os.path.isdir(path) and not os.path.islink(path)  # noqa: PTH112, PTH114 (Path's raise if denied)
