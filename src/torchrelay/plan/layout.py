"""The paths of a local pod's synced code, config files and logs.

Nothing can be mounted on this machine, so they get other paths, and the command and variables are rewritten.
"""

import posixpath
import re
from dataclasses import dataclass, field
from typing import Protocol

from torchrelay.dialects.config_maps import mounted_source
from torchrelay.jobspec.arena import SYNC_CONTAINER, SYNC_ROOT, SYNC_VOLUME
from torchrelay.model.job import MAIN_CONTAINER, Job, Replica, is_within
from torchrelay.model.meta import Files, Manifest

# Not inside another path, but right after `${X:-` or a short option such as `-c` will do.
_PATH_START = r"(?:(?<![\w./~-])|(?<=:-)|(?<=\s-[A-Za-z])|(?<=^-[A-Za-z]))"
_PATH_END = r"(?![\w-]|\.\w)"


class Disk(Protocol):
    def exists(self, path: str) -> bool: ...

    def can_write(self, path: str) -> bool: ...


@dataclass
class PodLayout:
    workdir: str
    """The pod's working directory."""
    code: str = ""
    logdir: str = ""
    files: dict[str, bytes] = field(default_factory=dict)
    """The config files to write, by path."""
    moved: dict[str, str] = field(default_factory=dict)
    """The local path for each path in the container. Paths below it move with it."""

    def relocate(self, text: str, container: str) -> str:
        """Return the text with the container's paths replaced by the local ones."""
        if container == SYNC_CONTAINER:
            return self.code if text == SYNC_ROOT else text  # A sync source may hold any path.
        paths = "|".join(map(re.escape, sorted(self.moved, key=len, reverse=True)))
        if not paths:
            return text
        return re.sub(f"{_PATH_START}(?:{paths}){_PATH_END}", lambda found: self.moved[found[0]], text)


def lay_out(job: Job, replica: Replica, files: Files, *, root: str, cwd: str, disk: Disk) -> PodLayout:
    """Return a pod's layout below `root`, the job's directory.

    A directory that exists here keeps its path.
    """
    layout = PodLayout(cwd)
    volumes = {volume["name"]: volume for volume in replica.role.pod_spec.get("volumes", ())}
    for mount in replica.role.main_container.get("volumeMounts", ()):
        path, source = posixpath.normpath(mount["mountPath"]), mounted_source(volumes[mount["name"]])
        if mount["name"] == SYNC_VOLUME:
            layout.workdir = f"{root}/{replica.name}"
            layout.code = layout.moved[path] = f"{layout.workdir}/code"
        elif source.get("name") in files:
            directory = f"{root}/{source['name']}"
            for name, content in _named_files(source, files[source["name"]]).items():
                layout.files[f"{directory}/{name}"] = content
            mounted = posixpath.normpath(f"{directory}/{mount.get('subPath', '')}")
            for file in layout.files:
                if is_within(file, mounted):
                    layout.moved[path + file.removeprefix(mounted)] = file
            if not disk.exists(path):
                layout.moved[path] = mounted

    logdir = job.logdir or ""
    if any(is_within(logdir, path) for path in layout.moved):
        layout.logdir = layout.relocate(logdir, MAIN_CONTAINER)
    elif logdir.startswith("/") and not disk.can_write(logdir):
        layout.logdir = layout.moved[posixpath.normpath(logdir)] = f"{root}/logs"
    elif logdir:
        layout.logdir = logdir if "://" in logdir else posixpath.join(layout.workdir, logdir)
    return layout


def _named_files(source: Manifest, contents: dict[str, bytes]) -> dict[str, bytes]:
    if "items" not in source:
        return contents
    return {
        posixpath.normpath(f"/{item['path']}").lstrip("/"): contents[item["key"]]  # Never outside the volume.
        for item in source["items"]
        if item["key"] in contents
    }
