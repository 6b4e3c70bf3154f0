"""Pack the working directory into a job, so that no image has to be built.

`FileLister` chooses the files, `read_contents` reads them within the limits, and `pack` archives them. `ship`
does all three.
"""

import gzip
import hashlib
import io
import json
import os
import posixpath
import stat
import tarfile
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import accumulate
from pathlib import Path, PurePosixPath
from typing import IO, NamedTuple

from msgspec.structs import replace

from torchrelay.client.file_listing import FileLister, is_home_or_root
from torchrelay.jobspec import checks, volumes
from torchrelay.jobspec.builder import (
    NO_IMAGE,
    WORKING_DIR,
    BuiltJob,
    carrying_requirements,
    refuse,
)
from torchrelay.jobspec.options import JobOptions
from torchrelay.model.errors import TorchrelayError
from torchrelay.model.job import is_within
from torchrelay.model.safe_text import short_list
from torchrelay.model.units import readable_size
from torchrelay.protocol import stored_files
from torchrelay.protocol.launch import CODE_VARIABLE
from torchrelay.protocol.stored_files import StoredFile

MAX_BYTES = 10 * 2**20
"""The most that goes in Secrets."""
MAX_STORED_BYTES = 8 * 2**30
"""The most that goes by way of the job's output."""
_ARCHIVED_OF_A_LARGE_PROJECT = 2**20
MAX_FILES = 20_000
_FIX = "name them in .gitignore (and 'git rm --cached' those that are tracked), and mount data with --data"
CHUNK_BYTES = 1_000_000
"""A Secret holds 1 MiB, counted before base64."""
_TIME = 946684800  # Any fixed time would do, but zipfile refuses files from before 1980.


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
    stored: list[StoredFile] = field(default_factory=list)
    """The files that go by way of the job's output."""

    @property
    def paths(self) -> set[str]:
        return {*self.files, *self.links, *(each.path for each in self.stored)}

    @property
    def size(self) -> int:
        return sum(len(each.content) for each in self.files.values()) + sum(each.size for each in self.stored)


def read_contents(root: Path, paths: Sequence[str], *, has_output: bool) -> ProjectFiles:
    """Read the files below `root`, a resolved path. Sockets, pipes and devices are skipped, as by git.

    A file that grows meanwhile, such as a log, is cut at the size that counted towards the limit.
    """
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
    _check_size(root, sizes, MAX_STORED_BYTES if has_output else MAX_BYTES)

    contents, archived = ProjectFiles(), _archived(sizes)
    for path, size in sizes.items():
        is_executable = bool(found[path].st_mode & stat.S_IXUSR)
        with _reading(path), (root / path).open("rb") as file:
            if path in archived:
                contents.files[path] = ShippedFile(file.read(size), is_executable)
            else:
                contents.stored.append(StoredFile(path, _digest(file, size), file.tell(), is_executable))

    targets = {root / path: path for path in (".", *sizes, *_directories_of(sizes))}
    for path in (path for path, status in found.items() if stat.S_ISLNK(status.st_mode)):
        if target := targets.get(Path(os.path.realpath(root / path))):
            contents.links[path] = posixpath.relpath(f"/{target}", posixpath.dirname(f"/{path}"))
        else:
            contents.stray_links.append(path)
    return contents


def _archived(sizes: Mapping[str, int]) -> set[str]:
    """Return the files for the archive. A large project's are those that a pod's set-up may read first."""
    if sum(sizes.values()) <= MAX_BYTES:
        return set(sizes)
    paths = sorted(
        sizes, key=lambda path: (not path.endswith((".sh", ".txt")) or sizes[path] > 2**16, sizes[path])
    )
    totals = accumulate(sizes[path] for path in paths)
    return {path for path, total in zip(paths, totals, strict=True) if total <= _ARCHIVED_OF_A_LARGE_PROJECT}


def _digest(file: IO[bytes], limit: int) -> str:
    digest = hashlib.sha256()
    while data := file.read(min(limit - file.tell(), stored_files.CHUNK_BYTES)):
        digest.update(data)
    return digest.hexdigest()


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


def _check_size(root: Path, sizes: Mapping[str, int], limit: int) -> None:
    if (total := sum(sizes.values())) > limit:
        more = "give the job an --output to send them through, or " if total <= MAX_STORED_BYTES else ""
        largest = ", ".join(f"{path} ({readable_size(size)})" for path, size in Counter(sizes).most_common(5))
        raise TorchrelayError(
            f"{root} has {readable_size(total)} to ship, over the limit of {readable_size(limit)}; "
            f"the largest files are {largest}; {more}{_FIX}"
        )


def pack(contents: ProjectFiles) -> list[bytes]:
    """Return the contents as a .tar.gz, in chunks. Equal contents give equal bytes."""
    buffer, files = io.BytesIO(), dict(contents.files)
    if contents.stored:
        files[stored_files.INDEX_FILE] = ShippedFile(json.dumps(contents.stored).encode(), executable=False)
    with tarfile.open(fileobj=buffer, mode="w", format=tarfile.GNU_FORMAT, encoding="utf-8") as archive:
        for path in sorted(_directories_of(contents.paths)):
            archive.addfile(_entry(path, tarfile.DIRTYPE, 0o755))
        for path, file in sorted(files.items()):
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


def ship(
    job: BuiltJob,
    directory: Path,
    include: Sequence[str] = (),
    *,
    needs_files: bool = True,
) -> tuple[BuiltJob, ProjectFiles]:
    """Return the job with `directory` among its files, and the contents that were packed.

    Unless it `needs_files`, the home directory is skipped and not refused.
    """
    root = directory.resolve()
    arguments = _for_a_cluster(job.args, root)
    listing = FileLister(root, include)
    is_skipped = is_home_or_root(root) and not (needs_files or include)
    paths = [] if is_skipped else listing.paths()
    # Unpacking them would overwrite files on the user's volume, or fail on a read-only one.
    covered = _under_mounts(paths, arguments)
    contents = read_contents(
        root,
        [path for path in paths if path not in covered],
        has_output=arguments.has_output,
    )
    if arguments.script_at is not None:
        _check_script(posixpath.normpath(arguments.script[arguments.script_at]), contents, covered)
    if arguments.requirements:  # Point to the file in the code, or add it as a file of its own.
        file = Path(arguments.requirements).resolve()
        if file.is_relative_to(root) and (path := file.relative_to(root).as_posix()) in contents.files:
            arguments = replace(arguments, requirements=posixpath.join(arguments.working_dir, path))
        else:
            arguments = carrying_requirements(arguments, arguments.requirements)

    left_out = sorted({*listing.left_out, *contents.stray_links} - contents.paths)
    shipped = BuiltJob(
        replace(arguments, code=pack(contents), stored_files=contents.stored, left_out=left_out)
    )
    if is_skipped:
        shipped.notes.append(
            f"no files are shipped from {root}; to use modules of your own, work in their directory"
        )
    shipped.notes += [f"while listing the files to ship: {warning}" for warning in listing.warnings[:3]]
    if contents.stray_links:
        shipped.notes.append(f"links to what is not shipped are left out: {short_list(contents.stray_links)}")
    if covered:
        shipped.notes.append(
            f"files under a volume's mount point are left out: {short_list(sorted(covered))}"
        )
    return shipped, contents


def require_image(given: JobOptions) -> None:
    if given.image == NO_IMAGE:
        refuse(
            [("--image", "is needed on a cluster; name one that has PyTorch, or use --local to train here")]
        )


def _for_a_cluster(given: JobOptions, root: Path) -> JobOptions:
    """Adapt the options to a cluster, with placeholder code so that mounts are checked before any is read."""
    require_image(given)
    if CODE_VARIABLE in dict(given.env):
        refuse([("--env", f"{CODE_VARIABLE} is set by 'run'; drop it")])
    words = list(given.script)
    if (at := given.script_at) is not None:
        path = _relative(words[at], root)
        words[at] = f"./{path}" if path.startswith("-") or not at else path
    arguments = replace(
        given,
        script=words,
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
    if script in contents.paths:
        return
    if script in covered:
        why = "a volume is mounted over it; mount that elsewhere"
    elif script in contents.stray_links:
        why = "it is a link to a file that is not; put a copy in its place"
    else:
        why = (
            "git ignores it, or it is in a virtual environment or named like a credential; "
            "move it, or name it with --include"
        )
    raise TorchrelayError(f"{script!r} would not be shipped, as {why}")
