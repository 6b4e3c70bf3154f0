"""Pack the working directory into a job, so that no image has to be built.

`FileLister` chooses the files, `read_contents` reads them within the limits, and `pack` archives them. `ship`
does all three.
"""

import gzip
import io
import os
import posixpath
import re
import shutil
import stat
import subprocess
import tarfile
import tempfile
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from msgspec.structs import replace

from torchrelay.jobspec import checks, volumes
from torchrelay.jobspec.builder import (
    NO_IMAGE,
    WORKING_DIR,
    BuiltJob,
    carrying_requirements,
    refuse,
    script_words,
)
from torchrelay.jobspec.options import JobOptions
from torchrelay.model.errors import TorchrelayError
from torchrelay.model.job import is_within
from torchrelay.model.safe_text import short_list
from torchrelay.model.units import readable_size
from torchrelay.protocol.launch import CODE_VARIABLE

LISTING_SECONDS = 15

_LS_FILES = ("ls-files", "-z", "--cached", "--others", "--exclude-standard", "--exclude=__pycache__")
# A hook or an alias sets these for its own repository, and they would misdirect git in a nested one.
_REPOSITORY_VARIABLES = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_COMMON_DIR")
_CREDENTIALS = re.compile(
    r"\.env([._-].*)?|.*\.env|\.envrc|[._]netrc|\.git-credentials|\.(pypirc|npmrc|pgpass|s3cfg|boto|vault-token)"
    r"|\.(ssh|kube|aws|azure|docker|gnupg|kaggle|huggingface)|id_(rsa|dsa|ecdsa|ed25519)|kubeconfig"
    r"|kaggle\.json|application_default_credentials\.json"
)

MAX_BYTES = 10 * 2**20
MAX_FILES = 20_000
_FIX = "name them in .gitignore (and 'git rm --cached' those that are tracked), and mount data with --data"
CHUNK_BYTES = 1_000_000
"""A Secret holds 1 MiB, counted before base64."""
_TIME = 946684800  # Any fixed time would do, but zipfile refuses files from before 1980.


def is_never_shipped(name: str) -> bool:
    """Return whether a file or directory of this name is always left out.

    Case is ignored, as on some disks.
    """
    name = name.lower()
    return name in (".git", "__pycache__") or bool(_CREDENTIALS.fullmatch(name))


class FileLister:
    """Lists the files that git does not ignore, without credentials and virtual environments."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.warnings: list[str] = []
        self._deadline = time.monotonic() + LISTING_SECONDS
        self._entered = {"": True}

    def paths(self) -> list[str]:
        """Return the files' sorted, relative paths. One that git tracks may no longer exist."""
        if self.root in (Path("/"), Path(os.path.realpath(os.path.expanduser("~")))):  # noqa: PTH111 (Path's may raise)
            raise TorchrelayError(
                f"{self.root} is your home or the root directory, and all of it would be shipped; "
                "run from the project's own directory"
            )
        paths = set(self._from_git("") if shutil.which("git") else self._walk(""))
        secret = tuple(self._linked_credentials())
        return sorted(path for path in paths if not f"{path}/".startswith(secret))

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
        for entry in self._ls_files(self.root / directory):
            self._seconds_left()
            path = f"{directory}/{entry}".strip("/")
            parent, _, name = path.rpartition("/")
            if is_never_shipped(name) or name == "." or not self._enters(parent):
                continue
            if not _is_directory(f"{self.root}/{path}"):
                yield path
            elif self._enters(path) and os.path.lexists(self.root / path / ".git"):
                # Of a submodule or a nested repository git lists the name only.
                yield from self._from_git(path)

    def _walk(self, directory: str) -> Iterator[str]:
        self._seconds_left()
        try:
            names = [each.name for each in (self.root / directory).iterdir()]
        except OSError as error:
            self.warnings.append(f"could not open directory {directory!r}: {error.strerror}")
            return
        if {".git", ".gitignore"} & set(names):
            raise TorchrelayError(
                f"without git, what it ignores in {self.root / directory} would be shipped too; install git"
            )
        for name in names:
            path = f"{directory}/{name}".lstrip("/")
            if _is_directory(f"{self.root}/{path}"):
                yield from self._walk(path) if self._enters(path) else ()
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
                and not any(os.path.lexists(f"{path}/{mark}") for mark in ("pyvenv.cfg", "conda-meta"))
            )
        return self._entered[directory]

    def _ls_files(self, directory: Path) -> list[str]:
        done = self._git(directory, *_LS_FILES)
        if done.returncode and b"not a git repository" in done.stderr:
            # With an empty repository elsewhere, git reads the directory's .gitignore files all the same.
            with tempfile.TemporaryDirectory(prefix="torchrelay-") as empty:
                self._git(Path(empty), "init", "--quiet", "--bare", "--template=")
                done = self._git(directory, f"--git-dir={empty}", "--work-tree=.", *_LS_FILES)
        said = done.stderr.decode(errors="replace").splitlines()
        if done.returncode:
            cause = said[0] if said else f"exit {done.returncode}"
            raise TorchrelayError(
                f"git cannot list the files to ship ({cause}); fix what 'git status' says in {directory}"
            )
        self.warnings += [line.removeprefix("warning: ") for line in said]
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


class ShippedFile(NamedTuple):
    content: bytes
    executable: bool


@dataclass
class ProjectFiles:
    """The files and links to ship, by their paths relative to the working directory."""

    files: dict[str, ShippedFile] = field(default_factory=dict)
    links: dict[str, str] = field(default_factory=dict)
    """Each leads straight to a shipped file or directory, by a relative path."""
    stray_links: list[str] = field(default_factory=list)
    """Left out, since what they lead to is not shipped."""


def read_contents(root: Path, paths: Sequence[str]) -> ProjectFiles:
    """Read the files below `root`, a resolved path. Sockets, pipes and devices are skipped, as by git."""
    if len(paths) > MAX_FILES:
        counts = Counter(path.partition("/")[0] if "/" in path else "." for path in paths)
        fullest = ", ".join(f"{directory}/ ({count})" for directory, count in counts.most_common(3))
        raise TorchrelayError(
            f"{root} has {len(paths)} files to ship and the limit is {MAX_FILES}; "
            f"most are in {fullest}; {_FIX}"
        )
    found = {}
    for path in paths:
        with _reading(path), suppress(FileNotFoundError, NotADirectoryError):
            found[path] = (root / path).lstat()
    sizes = {path: status.st_size for path, status in found.items() if stat.S_ISREG(status.st_mode)}
    _check_size(root, sizes)

    contents, room = ProjectFiles(), MAX_BYTES
    for path in sizes:
        with _reading(path), (root / path).open("rb") as file:
            content = file.read(min(room + 1, os.fstat(file.fileno()).st_size))
        contents.files[path] = ShippedFile(content, bool(found[path].st_mode & stat.S_IXUSR))
        sizes[path], room = len(content), room - len(content)
        if room < 0:  # It has grown meanwhile.
            _check_size(root, sizes)

    targets = {root / path: path for path in (".", *sizes, *_directories_of(sizes))}
    for path in (path for path, status in found.items() if stat.S_ISLNK(status.st_mode)):
        if target := targets.get(Path(os.path.realpath(root / path))):
            contents.links[path] = posixpath.relpath(f"/{target}", posixpath.dirname(f"/{path}"))
        else:
            contents.stray_links.append(path)
    return contents


def _directories_of(paths: Iterable[str]) -> set[str]:
    return {str(directory) for path in paths for directory in PurePosixPath(path).parents} - {"."}


@contextmanager
def _reading(path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise TorchrelayError(
            f"{path!r} cannot be shipped ({error.strerror}); fix that, or name it in .gitignore"
        ) from None


def _check_size(root: Path, sizes: Mapping[str, int]) -> None:
    if (total := sum(sizes.values())) > MAX_BYTES:
        largest = ", ".join(f"{path} ({readable_size(size)})" for path, size in Counter(sizes).most_common(5))
        raise TorchrelayError(
            f"{root} has {readable_size(total)} to ship, over the limit of {MAX_BYTES >> 20} MiB; "
            f"the largest files are {largest}; {_FIX}"
        )


def pack(contents: ProjectFiles) -> list[bytes]:
    """Return the contents as a .tar.gz, in chunks. Equal contents give equal bytes."""
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w", format=tarfile.GNU_FORMAT, encoding="utf-8") as archive:
        for path in sorted(_directories_of([*contents.files, *contents.links])):
            archive.addfile(_entry(path, tarfile.DIRTYPE, 0o755))
        for path, file in sorted(contents.files.items()):
            entry = _entry(path, tarfile.REGTYPE, 0o755 if file.executable else 0o644)
            entry.size = len(file.content)
            archive.addfile(entry, io.BytesIO(file.content))
        # Last, so that nothing is ever unpacked through a link.
        for path, target in sorted(contents.links.items()):
            entry = _entry(path, tarfile.SYMTYPE, 0o777)
            entry.linkname = target
            archive.addfile(entry)
    packed = gzip.compress(buffer.getvalue(), compresslevel=6, mtime=0)
    return [packed[start : start + CHUNK_BYTES] for start in range(0, len(packed), CHUNK_BYTES)]


def _entry(path: str, kind: bytes, mode: int) -> tarfile.TarInfo:
    entry = tarfile.TarInfo(path)
    entry.type, entry.mode, entry.mtime = kind, mode, _TIME
    return entry


def ship(job: BuiltJob, directory: Path) -> tuple[BuiltJob, ProjectFiles]:
    """Return the job with `directory` among its files, and the contents that were packed."""
    root = directory.resolve()
    arguments = _for_a_cluster(job.args, root)
    listing = FileLister(root)
    paths = listing.paths()
    # Unpacking them would overwrite files on the user's volume, or fail on a read-only one.
    covered = _under_mounts(paths, arguments)
    contents = read_contents(root, [path for path in paths if path not in covered])
    _check_script(posixpath.normpath(arguments.script[0]), contents, covered)
    if arguments.requirements:  # Point to the file in the code, or add it as a file of its own.
        file = Path(arguments.requirements).resolve()
        if file.is_relative_to(root) and (path := file.relative_to(root).as_posix()) in contents.files:
            arguments = replace(arguments, requirements=posixpath.join(arguments.working_dir, path))
        else:
            arguments = carrying_requirements(arguments, arguments.requirements)

    shipped = BuiltJob(replace(arguments, code=pack(contents)))
    shipped.notes += [f"while listing the files to ship: {warning}" for warning in listing.warnings[:3]]
    if contents.stray_links:
        shipped.notes.append(f"links to what is not shipped are left out: {short_list(contents.stray_links)}")
    if covered:
        shipped.notes.append(
            f"files under a volume's mount point are left out: {short_list(sorted(covered))}"
        )
    return shipped, contents


def _for_a_cluster(given: JobOptions, root: Path) -> JobOptions:
    """Adapt the options to a cluster, with placeholder code so that mounts are checked before any is read."""
    if given.image == NO_IMAGE:
        refuse(
            [("--image", "is needed on a cluster; name one that has PyTorch, or use --local to train here")]
        )
    if CODE_VARIABLE in dict(given.env):
        refuse([("--env", f"{CODE_VARIABLE} is set by 'run'; drop it")])
    arguments = replace(
        given,
        script=script_words(_relative(given.script[0], root), given.script[1:]),
        code=[b""],
        working_dir=given.working_dir or WORKING_DIR,
        env=[*given.env, (CODE_VARIABLE, volumes.CODE_DIR)],
    )
    refuse(checks.problems(arguments))
    return arguments


def _relative(script: str, root: Path) -> str:
    """Return the script's path relative to `root`. A script that is itself a link keeps its name."""
    path = Path(os.path.realpath((root / script).parent), Path(script).name)
    if not path.is_relative_to(root):
        raise TorchrelayError(
            f"{script!r} is outside the working directory, which is all that is shipped; "
            "run from a directory that holds it"
        )
    return path.relative_to(root).as_posix()


def _under_mounts(paths: Sequence[str], arguments: JobOptions) -> set[str]:
    home = posixpath.normpath(arguments.working_dir)
    points = [posixpath.normpath(mount.path) for mount in volumes.mounts(arguments, token="")]
    inside = [point for point in points if point != home and is_within(point, home)]
    return {path for path in paths for point in inside if is_within(f"{home}/{path}", point)}


def _check_script(script: str, contents: ProjectFiles, covered: set[str]) -> None:
    if script in contents.files or script in contents.links:
        return
    if script in covered:
        why = "a volume is mounted over it; mount that elsewhere"
    elif script in contents.stray_links:
        why = "it is a link to a file that is not; put a copy in its place"
    else:
        why = (
            "git ignores it, or it is in a virtual environment or named like a credential; "
            "move it, or take it out of .gitignore"
        )
    raise TorchrelayError(f"{script!r} would not be shipped, as {why}")
