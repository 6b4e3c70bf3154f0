"""The job that `run` makes of a script: Workers only, and supervised."""

from collections.abc import Mapping, Sequence
from pathlib import PurePath

from msgspec.structs import replace

from torchrelay.dialects.arena.arguments import Arguments
from torchrelay.dialects.arena.manifest import job_manifest
from torchrelay.model.meta import Manifest
from torchrelay.model.names import as_job_name, with_random_suffix

NO_IMAGE = "none"
"""Stands where the schema wants an image, in a job that is only meant for this machine."""
WORKING_DIR = "/torchrelay/work"


def script_arguments(script: str, arguments: Sequence[str]) -> Arguments:
    """`run`'s defaults. They hold nothing that this machine would have to call unused."""
    return Arguments(
        name=with_random_suffix(f"{as_job_name(PurePath(script).stem)}-"),
        script=script_words(script, arguments),
        image=NO_IMAGE,
        image_pull_policy="",  # Kubernetes' default spares a tagged image the trip to its registry.
        working_dir="",
        clean_task_policy="None",
        supervise=True,
    )


def script_words(script: str, arguments: Sequence[str]) -> list[str]:
    """What follows `python`, which must not take the script for an option."""
    return [f"./{script}" if script.startswith("-") else script, *arguments]


def script_manifest(
    script: str,
    arguments: Sequence[str],
    *,
    name: str | None,
    workers: int,
    nproc_per_node: str | None,
    gpus: int,
    env: Mapping[str, str],
) -> Manifest:
    """The job for this machine, from the most common settings."""
    defaults = script_arguments(script, arguments)
    settings = replace(
        defaults,
        name=defaults.name if name is None else name,
        workers=workers,
        nproc_per_node=nproc_per_node or "",
        gpus=gpus,
        env=list(env.items()),
    )
    return job_manifest(settings, user="", default_pull_secrets=(), token="")
