"""Choose the files of a project that `run` ships."""

import glob
import os
import posixpath
import shutil
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from torchrelay.jobspec.builder import refuse
from torchrelay.model.errors import TorchrelayError
from torchrelay.protocol.stored_files import is_environment, is_never_shipped

LISTING_SECONDS = 15

_LS_FILES = ("ls-files", "-z", "--cached", "--others", "--exclude-standard", "--exclude=__pycache__")
_LS_IGNORED = ("ls-files", "-z", "--others", "--ignored", "--exclude-standard", "--directory")
# A hook or an alias sets these for its own repository, and they would misdirect git in a nested one.
_REPOSITORY_VARIABLES = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_COMMON_DIR")


def is_home_or_root(directory: Path) -> bool:
    return directory in (Path("/"), Path(os.path.realpath(os.path.expanduser("~"))))  # noqa: PTH111 (Path's may raise)


class FileLister:
    """Lists the files that git does not ignore or `include` names, without credentials and environments."""

    def __init__(self, root: Path, include: Sequence[str] = ()) -> None:
        self.root = root
        self.left_out: list[str] = []
        """What git ignores, whether or not some of it is included, and the credentials."""
        self._include = include
        self.warnings: list[str] = []
        self._deadline = time.monotonic() + LISTING_SECONDS
        self._entered = {"": True}

    def paths(self) -> list[str]:
        """Return the files' sorted, relative paths. One that git tracks may no longer exist."""
        if is_home_or_root(self.root):
            raise TorchrelayError(
                f"{self.root} is your home or the root directory, and all of it would be shipped; "
                "run from the project's own directory"
            )
        paths = set(self._from_git("") if shutil.which("git") else self._walk(""))
        for pattern in self._include:
            paths.update(self._included(pattern))
        secret = tuple(self._linked_credentials())
        return sorted(path for path in paths if not f"{path}/".startswith(secret))

    def _included(self, pattern: str) -> list[str]:
        """Return the files that a path or a glob names, and those in the directories that it names."""
        if not pattern:  # As from a shell variable that is not set.
            refuse([("--include", "is empty; give a path or a glob")])
        is_path = os.path.lexists(self.root / pattern)
        matches = [pattern] if is_path else glob.iglob(pattern, root_dir=self.root, recursive=True)  # noqa: PTH207
        found: list[str] = []
        for match in matches:
            self._seconds_left()
            named = Path(os.path.normpath(self.root / match))
            path = os.path.relpath(Path(os.path.realpath(named.parent), named.name), self.root)
            if path.split("/")[0] == "..":
                refuse([("--include", f"{pattern!r} is outside the working directory; mount it with --data")])
            parent, _, name = path.rpartition("/")
            if _is_directory(f"{self.root}/{path}"):
                path = "" if path == "." else path
                found += self._walk(path, is_included=True) if self._enters(path) else ()
            elif self._enters(parent) and not is_never_shipped(name):
                found.append(path)
        if not found:
            fix = "begin with **/ to match at any depth; credentials and environments are never shipped"
            refuse([("--include", f"{pattern!r} names no file to ship; {fix}")])
        return found

    def _linked_credentials(self) -> Iterator[str]:
        """Yield the targets of links such as `.env`, each with a final slash.

        Git may ignore only the link.
        """
        for directory in (directory for directory, is_entered in self._entered.items() if is_entered):
            with suppress(OSError), os.scandir(self.root / directory) as entries:
                for entry in entries:
                    if entry.is_symlink() and is_never_shipped(entry.name):
                        yield os.path.relpath(os.path.realpath(entry), self.root) + "/"

    def _from_git(self, directory: str) -> Iterator[str]:
        ignored = self._ls_files(self.root / directory, _LS_IGNORED)
        self.left_out += [posixpath.join(directory, each) for each in ignored if "__pycache__" not in each]
        for entry in self._ls_files(self.root / directory, _LS_FILES):
            self._seconds_left()
            path = f"{directory}/{entry}".strip("/")
            parent, _, name = path.rpartition("/")
            if is_never_shipped(name) or name == "." or not self._enters(parent):
                self.left_out.append(path)
                continue
            if not _is_directory(f"{self.root}/{path}"):
                yield path
            elif self._enters(path) and os.path.lexists(self.root / path / ".git"):
                # Of a submodule or a nested repository git lists the name only.
                yield from self._from_git(path)

    def _walk(self, directory: str, *, is_included: bool = False) -> Iterator[str]:
        self._seconds_left()
        try:
            names = [each.name for each in (self.root / directory).iterdir()]
        except OSError as error:
            self.warnings.append(f"could not open directory {directory!r}: {error.strerror}")
            return
        if {".git", ".gitignore"} & set(names) and not is_included:
            raise TorchrelayError(
                f"without git, what it ignores in {self.root / directory} would be shipped too; install git"
            )
        for name in names:
            path = f"{directory}/{name}".lstrip("/")
            if _is_directory(f"{self.root}/{path}"):
                yield from self._walk(path, is_included=is_included) if self._enters(path) else ()
            elif not is_never_shipped(name):
                yield path

    def _enters(self, directory: str) -> bool:
        """Return whether to list a directory.

        Never a link: git still lists a tracked directory that became one.
        """
        if directory not in self._entered:
            parent, _, name = directory.rpartition("/")
            path = f"{self.root}/{directory}"
            self._entered[directory] = (
                self._enters(parent)
                and not is_never_shipped(name)
                and _is_directory(path)
                and not is_environment(path)
            )
        return self._entered[directory]

    def _ls_files(self, directory: Path, command: Sequence[str]) -> list[str]:
        done = self._git(directory, *command)
        if done.returncode and b"not a git repository" in done.stderr:
            # With an empty repository elsewhere, git reads the directory's .gitignore files all the same.
            with tempfile.TemporaryDirectory(prefix="torchrelay-") as empty:
                self._git(Path(empty), "init", "--quiet", "--bare", "--template=")
                done = self._git(directory, f"--git-dir={empty}", "--work-tree=.", *command)
        said = done.stderr.decode(errors="replace").splitlines()
        if done.returncode:
            cause = said[0] if said else f"exit {done.returncode}"
            raise TorchrelayError(
                f"git cannot list the files to ship ({cause}); fix what 'git status' says in {directory}"
            )
        self.warnings += [line.removeprefix("warning: ") for line in said if command == _LS_FILES]
        return [os.fsdecode(entry) for entry in done.stdout.split(b"\0") if entry]

    def _git(self, directory: Path, *arguments: str) -> "subprocess.CompletedProcess[bytes]":
        env = {name: value for name, value in os.environ.items() if name not in _REPOSITORY_VARIABLES}
        try:
            return subprocess.run(
                ["git", "-c", "core.fsmonitor=", *arguments],  # A repository's settings start no program.
                cwd=directory,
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
            f"{self.root} is too large to ship: listing it took over {LISTING_SECONDS} s; "
            "run from the project's own directory, and name its data in .gitignore"
        )


def _is_directory(path: str) -> bool:
    return os.path.isdir(path) and not os.path.islink(path)  # noqa: PTH112, PTH114 (Path's raise if denied)
