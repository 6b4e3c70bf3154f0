"""A script's job, made fit for a cluster: it carries the working folder."""

import os
import posixpath
from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import replace

from torchrelay.client.shipping.archive import pack
from torchrelay.client.shipping.contents import Contents, read_contents
from torchrelay.client.shipping.listing import Listing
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
from torchrelay.protocol.launch import CODE_VARIABLE


def ship(job: BuiltJob, folder: Path) -> tuple[BuiltJob, Contents]:
    """The job with `folder` among its files, and what was taken from there."""
    root = folder.resolve()
    arguments = _for_a_cluster(job.args, root)
    listing = Listing(root)
    paths = listing.paths()
    # Unpacking them would overwrite files on the user's volume, or fail on a read-only one.
    covered = _under_mounts(paths, arguments)
    contents = read_contents(root, [path for path in paths if path not in covered])
    _check_script(posixpath.normpath(arguments.script[0]), contents, covered)
    if arguments.requirements:
        arguments = _with_shipped_requirements(arguments, root, contents)

    shipped = BuiltJob(replace(arguments, code=pack(contents)))
    shipped.notes += [f"while listing the files to ship: {warning}" for warning in listing.warnings[:3]]
    if contents.stray_links:
        shipped.notes.append(f"links to what is not shipped are left out: {_some(contents.stray_links)}")
    if covered:
        shipped.notes.append(f"files under a volume's mount point are left out: {_some(sorted(covered))}")
    return shipped, contents


def _for_a_cluster(given: JobOptions, root: Path) -> JobOptions:
    """With a stand-in for the code, so that its mounts are checked before the folder is read."""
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
        env=[*given.env, (CODE_VARIABLE, volumes.CODE_FOLDER)],
    )
    refuse(checks.problems(arguments))
    return arguments


def _with_shipped_requirements(arguments: JobOptions, root: Path, contents: Contents) -> JobOptions:
    """A file that is not part of the code goes along by itself."""
    file = Path(arguments.requirements).resolve()
    if file.is_relative_to(root) and (path := file.relative_to(root).as_posix()) in contents.files:
        return replace(arguments, requirements=posixpath.join(arguments.working_dir, path))
    return carrying_requirements(arguments, arguments.requirements)


def _relative(script: str, root: Path) -> str:
    """A script that is itself a link keeps its name."""
    path = Path(os.path.realpath((root / script).parent), Path(script).name)
    if not path.is_relative_to(root):
        raise TorchrelayError(
            f"{script!r} is outside the working folder, which is all that is shipped; "
            "run from a folder that holds it"
        )
    return path.relative_to(root).as_posix()


def _under_mounts(paths: Sequence[str], arguments: JobOptions) -> set[str]:
    home = posixpath.normpath(arguments.working_dir)
    points = [posixpath.normpath(mount.path) for mount in volumes.mounts(arguments, token="")]
    inside = [point for point in points if point != home and is_within(point, home)]
    return {path for path in paths for point in inside if is_within(f"{home}/{path}", point)}


def _check_script(script: str, contents: Contents, covered: set[str]) -> None:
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


def _some(paths: Sequence[str]) -> str:
    return ", ".join(paths[:3]) + (f" and {len(paths) - 3} more" if len(paths) > 3 else "")
