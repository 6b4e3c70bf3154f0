"""Checkpoints as they are stored: their names and records, and which ones a job resumes from and keeps.

    checkpoint-0003-000012-step-1200/   the twelfth save under the third lease on this directory or URL
        manifest.json                   its `Manifest`
    checkpoint-1200/                    a framework's checkpoint in a directory
        torchrelay.json                 its number among the directory's saves, and its `Manifest`
    .unfinished/NAME, .discarded/NAME   empty objects that stand in for renames behind a URL

Anything else is the user's, and is left alone. Checkpoints rank by the order of their saves, never by step or
time: an attempt that was cut off may be ahead in both.
"""

from __future__ import annotations

import json
import re
import zlib
from contextlib import suppress
from dataclasses import asdict, dataclass, field, fields, replace
from typing import Any, Collection, NamedTuple, Sequence

FORMAT = 2
"""Raise it for any change that an older release would misread, and go on reading the older formats."""

MANIFEST_FILE = "manifest.json"
RECORD_FILE = "torchrelay.json"
UNFINISHED, DISCARDED = ".unfinished", ".discarded"
REPLACED = "replaced-"
"""The prefix of a framework's checkpoint that made way for another of the same step."""
BLOCK_BYTES = 16 << 20  # Behind a URL, each is a request.

_NAME = re.compile(r"checkpoint-([0-9]{4,})-([0-9]{6,})-step-([0-9]+)")
_FRAMEWORK_NAME = re.compile(rf"(?:{REPLACED}[0-9]+-)?checkpoint-([0-9]+)")


class CorruptCheckpoint(Exception):
    """A checkpoint's file is missing or corrupt. The message says which."""


class NewerFormat(Exception):
    """A later release wrote the checkpoint."""


class CheckpointName(NamedTuple):
    generation: int
    """The number of the lease that it was saved under."""
    serial: int
    step: int

    def __str__(self) -> str:
        return f"checkpoint-{self.generation:04}-{self.serial:06}-step-{self.step}"


@dataclass(frozen=True)
class Origin:
    """Who saved a checkpoint."""

    job_name: str
    """NAMESPACE/NAME. Empty for a script that no job started."""
    run: str
    """The same for all attempts of one job, and different for a later job of the same name."""
    lineage: str
    """Shared with the checkpoint that the run resumed from, unless it was told where to start."""
    arguments: str
    """A digest of the script's arguments, which may hold secrets."""


@dataclass(frozen=True)
class Manifest:
    """What a checkpoint holds, with checksums of its files and of itself."""

    job: str = ""
    attempt: int = 0
    world_size: int = 0
    seed: int = 0
    position: dict[str, Any] = field(default_factory=dict)
    objects: dict[str, list[str]] = field(default_factory=dict)
    """For each of a Session's objects, the key of every rank's pickle. Empty for a framework's files."""
    files: dict[str, str] = field(default_factory=dict)
    """For each file, `N bytes, crc32 X`. Format 1 has only the size for a framework's directory."""
    origin: Origin | None = None
    """None in format 1, which has none of the later fields either."""
    saved_at: float | None = None
    is_milestone: bool = False
    notes: dict[str, Any] = field(default_factory=dict)
    """Whatever else the writer needs at a resume."""
    format: int = FORMAT

    def to_json(self) -> dict[str, Any]:
        content = asdict(self)
        return {**content, "checksum": _checksum(content)}

    def encode(self) -> bytes:
        return json.dumps(self.to_json(), indent=1).encode()

    @classmethod
    def from_json(cls, content: Any, checkpoint: object, file: str) -> Manifest:
        if not isinstance(content, dict) or not isinstance(content.get("format"), int):
            raise CorruptCheckpoint(f"{file} cannot be read")
        checksum = content.pop("checksum", None)
        # A manifest in which only the format's digit has flipped is damaged, and not newer.
        known = [each for each in range(1, FORMAT + 1) if checksum == _checksum({**content, "format": each})]
        if content["format"] > FORMAT and not known:
            raise NewerFormat(
                f"{checkpoint} has format {content['format']}, and this torchrelay reads up to {FORMAT}: "
                "upgrade it, or use another directory"
            )
        if content["format"] not in known:
            raise CorruptCheckpoint(f"{file} fails its checksum")
        manifest = cls(**{each.name: content[each.name] for each in fields(cls) if each.name in content})
        return replace(manifest, origin=Origin(**content["origin"])) if content.get("origin") else manifest

    @classmethod
    def read(cls, checkpoint: Any) -> Manifest:
        return cls.from_json(_read_json(checkpoint / MANIFEST_FILE), checkpoint, MANIFEST_FILE)

    @property
    def sizes(self) -> dict[str, int]:
        return {file: int(fingerprint.partition(" ")[0]) for file, fingerprint in self.files.items()}


@dataclass(frozen=True)
class CheckpointInfo:
    """A committed checkpoint, as its name and its record describe it. Its files have not been checked."""

    path: Any
    name: CheckpointName
    """A framework's checkpoint in a directory has generation 0, and without a record serial 0 too."""
    manifest: Manifest = field(default_factory=Manifest)
    damage: str = ""
    """Why its record cannot be read."""

    @property
    def step(self) -> int:
        return self.name.step

    @property
    def size(self) -> int:
        return sum(self.manifest.sizes.values())

    @property
    def has_record(self) -> bool:
        """Whether torchrelay recorded it. False if a framework wrote it by itself."""
        return bool(self.name.serial)

    @property
    def job_name(self) -> str:
        return self.manifest.origin.job_name if self.manifest.origin else ""

    @property
    def lineage(self) -> str:
        return self.manifest.origin.lineage if self.manifest.origin else ""

    def belongs_to(self, job_name: str, run: str = "") -> bool:
        """Return whether that job resumes from it by default. Any job does if it names none."""
        origin = self.manifest.origin
        return origin is None or origin.job_name == job_name or origin.run == run


def checkpoints_in(root: Any) -> list[CheckpointName]:
    """Return the names of the form `checkpoint-G-S-step-N` under `root`, newest first."""
    matches = (_NAME.fullmatch(entry.name) for entry in _entries(root))
    return sorted((CheckpointName(*map(int, match.groups())) for match in matches if match), reverse=True)


def list_checkpoints(root: Any, known: Sequence[CheckpointInfo] = ()) -> list[CheckpointInfo]:
    """Return the committed checkpoints under a Path-like `root`, newest first.

    Manifests never change, so those of `known` are not read again.
    """
    cache = {each.path.name: each for each in known if each.name.generation and not each.damage}
    entries = _entries(root)
    found = [cache.get(entry.name) or read_checkpoint(entry) for entry in entries]
    unfinished, discarded = (checkpoints_in(root / marks) for marks in (UNFINISHED, DISCARDED))
    committed = [
        each
        for each in found
        if each and each.name not in discarded and not (each.damage and each.name in unfinished)
    ]
    return sorted(committed, key=lambda each: (each.name, each.path.name), reverse=True)


def read_checkpoint(path: Any) -> CheckpointInfo | None:
    """Describe the checkpoint at `path`, or return None if it is not named like one."""
    if match := _NAME.fullmatch(path.name):
        name = CheckpointName(*map(int, match.groups()))
        try:
            return CheckpointInfo(path, name, Manifest.read(path))
        except CorruptCheckpoint as damage:
            return CheckpointInfo(path, name, damage=str(damage))
    if not (match := _FRAMEWORK_NAME.fullmatch(path.name)):
        return None
    record = read_record(path)
    name = CheckpointName(0, record.get("serial", 0), int(match[1]))
    if "manifest" not in record:
        files = {file: f"{size} bytes" for file, size in record.get("sizes", {}).items()}
        return CheckpointInfo(path, name, Manifest(files=files, notes=record.get("notes", {}), format=1))
    try:
        return CheckpointInfo(path, name, Manifest.from_json(record["manifest"], path, RECORD_FILE))
    except CorruptCheckpoint as damage:
        return CheckpointInfo(path, name, damage=str(damage))


def read_record(checkpoint: Any) -> dict[str, Any]:
    """Return a framework checkpoint's `torchrelay.json`, which is empty if it cannot be read."""
    with suppress(CorruptCheckpoint, NotADirectoryError):
        if isinstance(record := _read_json(checkpoint / RECORD_FILE), dict):
            return record
    return {}


def resume_candidates(found: Sequence[CheckpointInfo], job_name: str, run: str = "") -> list[CheckpointInfo]:
    """Return what a job resumes from by default, best first: the lineage of its newest checkpoint."""
    own = [each for each in found if each.belongs_to(job_name, run)]
    lineage = next((each.lineage for each in own if not each.damage), "")
    return [each for each in own if each.damage or each.lineage == lineage]


def prunable(
    lineage: Sequence[CheckpointInfo], keep: int, best: Collection[str] = ()
) -> list[CheckpointInfo]:
    """Return the checkpoints to delete from a lineage, given newest first, so that `keep` remain.

    The newest and those that `best` names stay, and count. Milestones stay, and do not count once they are
    older than the rest. Of two from one place in the training, only the newer stays.
    """
    latest: dict[object, CheckpointInfo] = {}
    for each in lineage:
        latest.setdefault((each.step, each.manifest.position.get("epoch")), each)
    distinct = list(latest.values())
    kept = [each for each in distinct if each is distinct[0] or each.path.name in best]
    kept += [each for each in distinct if each not in kept][: max(0, keep - len(kept))]
    kept += [each for each in distinct if each.manifest.is_milestone]
    return [each for each in lineage if each not in kept]


class Fingerprint:
    """A file's size and CRC-32, in the form that a manifest records."""

    def __init__(self) -> None:
        self.size = self._checksum = 0

    def add(self, block: bytes | memoryview) -> None:
        self.size += len(block)
        self._checksum = zlib.crc32(block, self._checksum)

    def __str__(self) -> str:
        return f"{self.size} bytes, crc32 {self._checksum:08x}"


def fingerprint(path: Any) -> str:
    found = Fingerprint()
    with path.open("rb") as file:
        while block := file.read(BLOCK_BYTES):
            found.add(block)
    return str(found)


def verify(checkpoint: Any, file: str, expected: str) -> None:
    """Raise CorruptCheckpoint if a file is missing or changed. Other errors may be the volume's."""
    try:
        found = fingerprint(checkpoint / file)
    except FileNotFoundError:
        raise CorruptCheckpoint(f"{file} is missing") from None
    if not found.startswith(expected):
        raise CorruptCheckpoint(f"{file} fails its checksum")


def _entries(root: Any) -> list[Any]:
    try:
        return list(root.iterdir())
    except FileNotFoundError:
        return []


def _read_json(file: Any) -> Any:
    try:
        return json.loads(file.read_bytes())
    except FileNotFoundError:
        raise CorruptCheckpoint(f"{file.name} is missing") from None
    except ValueError:
        raise CorruptCheckpoint(f"{file.name} cannot be read") from None


def _checksum(content: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(content, sort_keys=True).encode())
