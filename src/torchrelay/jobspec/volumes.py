"""A job's volumes, and the ConfigMaps and Secrets that hold its config files and shipped code."""

import posixpath
import re
from collections.abc import Iterator
from typing import NamedTuple

from torchrelay.jobspec.arena import SYNC_VOLUME, digest
from torchrelay.jobspec.options import ConfigFile, JobOptions, read_output
from torchrelay.model.job import is_within, resolve_logdir
from torchrelay.model.meta import Files, Manifest
from torchrelay.model.validation import is_dns_label

DEFAULT_LOGDIR = "/training_logs"
LOGS_VOLUME = "training-logs-volume"
CODE_VOLUME = "torchrelay-code"
CODE_DIR = "/torchrelay/code"
SUPERVISION_DIRS = (CODE_DIR, "/torchrelay/agent", "/torchrelay/run")
REQUIREMENTS_DIR = "/torchrelay/requirements"
FUNCTION_DIR = "/torchrelay/function"
PERSISTENT_FLAGS = ("--data", "--data-dir", "--output")
"""The flags whose volumes outlive a pod."""


class Mount(NamedTuple):
    flag: str
    path: str
    volume: Manifest
    read_only: bool = False
    sub_path: str = ""


def mounts(options: JobOptions, token: str) -> list[Mount]:
    """Return all mounts in Arena's order. `token` keeps this job's logs apart from others' on the node."""
    found = [*_code_mounts(options), *_users_mounts(options)]
    found += _output_mounts(options, found)
    directory = resolve_logdir(options.logdir or DEFAULT_LOGDIR, options.working_dir)
    if options.tensorboard and "://" not in directory:
        shared = (each for each in found if each.flag in PERSISTENT_FLAGS)
        if not any(is_within(directory, each.path) for each in shared):
            on_node = {"hostPath": {"path": f"/arena_logs/training{token}"}}
            # No standard allows a node's directory. The agents then copy the logs to TensorBoard's pod.
            source = {"emptyDir": {}} if options.pod_security else on_node
            found.append(Mount("--logdir", directory, {"name": LOGS_VOLUME, **source}))
    return found


def mount_containing(path: str, among: list[Mount]) -> Mount | None:
    """Return the innermost mount that contains a path, if any."""
    holding = (each for each in among if is_within(posixpath.normpath(path), each.path))
    return max(holding, key=lambda each: len(each.path), default=None)


def config_files(options: JobOptions) -> Files:
    """Return the contents of the ConfigMaps for `--config-file`, one for each directory."""
    return {
        _object_name(options, directory): {_key(file): file.content for file in files}
        for directory, files in config_directories(options).items()
    }


def code_files(options: JobOptions) -> Files:
    """Return the contents of the Secrets for the shipped code.

    They are named by content, or a kubelet would serve a deleted job's immutable Secret from its cache.
    """
    return {
        f"{options.name}-code-{number}-{digest(chunk)[:10]}": {f"{number:03}": chunk}
        for number, chunk in enumerate(options.code)
    }


def config_directories(options: JobOptions) -> dict[str, list[ConfigFile]]:
    directories: dict[str, list[ConfigFile]] = {}
    for file in options.config_file:
        directories.setdefault(posixpath.dirname(posixpath.normpath(file.target)), []).append(file)
    return directories


def _code_mounts(options: JobOptions) -> Iterator[Mount]:
    if options.code:
        chunks = {"sources": [{"secret": {"name": name}} for name in code_files(options)]}
        yield Mount("the shipped code", CODE_DIR, {"name": CODE_VOLUME, "projected": chunks}, True)
        yield Mount("--working-dir", options.working_dir, {"name": "torchrelay-work", "emptyDir": {}})


def _users_mounts(options: JobOptions) -> Iterator[Mount]:
    if options.sync_mode:
        path = posixpath.join(options.working_dir, "code")
        yield Mount("--sync-mode", path, {"name": SYNC_VOLUME, "emptyDir": {}})
    for claim, path in options.data:
        yield Mount("--data", path, _claim_volume(claim))
    for number, (name, path) in enumerate(options.secret):
        yield Mount(
            "--secret", path, {"name": f"torchrelay-secret-{number}", "secret": {"secretName": name}}, True
        )
    if options.share_memory or (options.share_memory is None and not options.supervised):
        memory = {"medium": "Memory", "sizeLimit": options.share_memory or "2Gi"}
        yield Mount("--share-memory", "/dev/shm", {"name": "dshm", "emptyDir": memory})
    for number, (on_node, path) in enumerate(options.data_dir):
        yield Mount(
            "--data-dir", path or on_node, {"name": f"training-data-{number}", "hostPath": {"path": on_node}}
        )
    for directory, files in config_directories(options).items():
        # These may hold a private index or a token, and Kubernetes' `view` role reads ConfigMaps.
        is_private = any(is_within(directory, each) for each in (REQUIREMENTS_DIR, FUNCTION_DIR))
        kind, key = ("secret", "secretName") if is_private else ("configMap", "name")
        source: Manifest = {key: _object_name(options, directory)}
        if any(_key(file) != posixpath.basename(file.target) for file in files):
            source["items"] = [{"key": _key(file), "path": posixpath.basename(file.target)} for file in files]
        yield Mount("--config-file", directory, {"name": digest(directory)[:15], kind: source})


def _output_mounts(options: JobOptions, others: list[Mount]) -> list[Mount]:
    """Return the mounts for `--output`. A claim that `--data` already mounts there is not mounted again."""
    output = read_output(options.output)
    if not options.output or output.is_url:
        return []
    found, on = [], mount_containing(output.root, others)
    if output.claim and not (on and on.volume == _claim_volume(output.claim)):
        on = Mount("--output", output.root, _claim_volume(output.claim))
        found.append(on)
    if on and on.flag in PERSISTENT_FLAGS and not options.supervised:
        # With no agent to make the job's directory, the kubelet does, as it does for any subPath.
        directory = output.of(options.name)
        found.append(Mount("--output", directory, on.volume, sub_path=posixpath.relpath(directory, on.path)))
    return found


def _claim_volume(claim: str) -> Manifest:
    # A claim's name may have dots and be long, or be one of our own volumes'. A volume's may not.
    usable = is_dns_label(claim) and not re.fullmatch(
        rf"dshm|{SYNC_VOLUME}|training-(data|logs)-.*|torchrelay-(agent|run|code|work|secret-.*)", claim
    )
    name = claim if usable else f"data-{digest(claim)[:15]}"
    return {"name": name, "persistentVolumeClaim": {"claimName": claim}}


def _object_name(options: JobOptions, directory: str) -> str:
    return f"{options.name}-{digest(directory)[:15]}"


def _key(file: ConfigFile) -> str:
    """Return the file's ConfigMap key: its name, or a digest if that has characters that a key may not."""
    name = posixpath.basename(file.target)
    return name if re.fullmatch(r"[-.\w]{1,253}", name, re.ASCII) else digest(name)
