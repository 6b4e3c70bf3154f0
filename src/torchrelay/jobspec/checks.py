"""Validate `JobOptions`. Each problem is named by its flag."""

import posixpath
import re
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import msgspec

from torchrelay.dialects.hardening import RESTRICTED
from torchrelay.dialects.kubeflow.dialect import check_nproc_per_node
from torchrelay.dialects.schema import POLICY_FIELDS
from torchrelay.jobspec import volumes
from torchrelay.jobspec.arena import parse_toleration
from torchrelay.jobspec.options import OPTIONS, ConfigFile, JobOptions, flag_of, read_output
from torchrelay.jobspec.sync import ignored_variables, sync_problems
from torchrelay.model import validation
from torchrelay.model.errors import InvalidJob
from torchrelay.model.job import GPU, QUEUE_ANNOTATION, is_within
from torchrelay.model.options import PARSERS, PREFIX
from torchrelay.model.schema import checked
from torchrelay.model.validation import PULL_POLICY

Problem = tuple[str, str]

MAX_NAME_LENGTH = 49
MAX_CONFIG_BYTES = 2**20


def problems(options: JobOptions) -> list[Problem]:
    """Return every problem with the options, as a flag and a message."""
    unusable = dict(_unusable_values(options))
    # The other checks take each value's type for granted, so they see the default in such a value's place.
    usable = msgspec.structs.replace(options, **{field: getattr(JobOptions(), field) for field in unusable})
    found = [
        *_identity(usable),
        *_resources(usable),
        *_placement(usable),
        *_storage(usable),
        *_secrets(usable),
        *_url("--output", usable.output),
        *_resuming(usable),
        *sync_problems(usable),
        *_supervision(usable),
        *_pod_security(usable),
    ]
    by_flag = {flag_of(field): problem for field, problem in unusable.items()}
    return [*by_flag.items(), *(problem for problem in found if problem[0] not in by_flag)]


def notes(options: JobOptions) -> Iterator[str]:
    """Yield warnings about options that are valid, but may not do what the user expects."""
    if options.gang:
        yield (
            f"--gang only labels the pods; scheduler-plugins holds them until there is a "
            f"PodGroup {options.name}, which an operator with --gang-scheduler-name makes"
        )
    if options.queue:
        yield f"--queue holds the job until a queue removes its annotation {QUEUE_ANNOTATION}"
    if options.fresh or options.resume_from:
        flag = "--fresh" if options.fresh else "--resume-from"
        yield f"{flag} acts on a Session or a callback; a script that loads checkpoints by itself ignores it"
    if ignored := ignored_variables(options):
        yield f"{', '.join(ignored)}: only a git-sync image, named with --sync-image, honours this"


def _caught(check: Callable[..., object], *values: Any) -> Iterator[Problem]:
    """Run a check, and yield its InvalidJob as a problem."""
    try:
        check(*values)
    except InvalidJob as error:
        yield error.field, error.problem


def _unusable_values(options: JobOptions) -> Iterator[tuple[str, str]]:
    """Yield the field and the problem for each value that has the wrong type or is not valid text."""
    for field in msgspec.structs.fields(JobOptions):
        value = getattr(options, field.name)
        if any(re.search("[\0\ud800-\udfff]", text) for text in _texts(value)):
            yield field.name, "holds bytes that are not text; write it as UTF-8"
            continue
        try:
            msgspec.convert(value, field.type)
        except msgspec.ValidationError as error:
            yield field.name, f"has the wrong type ({str(error).partition(' - ')[0]}); correct it"


def _texts(value: object) -> Iterator[str]:
    if isinstance(value, ConfigFile):
        yield value.target
    elif isinstance(value, str):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _texts(item)


def _identity(options: JobOptions) -> Iterator[Problem]:
    examples = {"name": "--name=mnist", "image": "--image=IMAGE", "command": '"python train.py"'}
    for field, example in examples.items():
        if not (getattr(options, field).strip() or (field == "command" and options.script)):
            yield flag_of(field), f"is missing; add {example}"
    # The limit is Arena's. A script's job has only that of its pods' names.
    if len(options.name) > MAX_NAME_LENGTH and not options.script:
        yield "--name", f"has {len(options.name)} characters; use at most {MAX_NAME_LENGTH}"
    elif options.name.strip():
        yield from _caught(validation.check_job_name, "--name", options.name)
    for field in ("image", "sync_image", "tensorboard_image"):
        if re.search(r"\s", getattr(options, field)):
            yield flag_of(field), "has white space in it; remove that"
    if options.image_pull_policy:
        yield from _caught(checked, options.image_pull_policy, PULL_POLICY, "--image-pull-policy")
    yield from _caught(
        checked, options.clean_task_policy, POLICY_FIELDS["cleanPodPolicy"], "--clean-task-policy"
    )
    for name, _ in options.env:
        yield from _caught(validation.check_variable_name, "--env", name)
    for key, value in options.label:
        yield from _caught(validation.check_label, "--label", key, value)
    for key, _ in options.annotation:
        yield from _caught(validation.check_keys, "--annotation", [key])
    if not options.tensorboard:
        for field in ("logdir", "tensorboard_image"):
            if getattr(options, field):
                yield flag_of(field), "does nothing without --tensorboard; add that, or drop this"


def _resources(options: JobOptions) -> Iterator[Problem]:
    for field, option in OPTIONS.items():
        if option.maximum:
            rule = {"type": "integer", "minimum": 0, "maximum": option.maximum}
            yield from _caught(checked, getattr(options, field) or 0, rule, flag_of(field))
    if options.min_workers > options.workers:
        yield "--workers", f"has MIN above MAX; write {options.workers}:{options.min_workers}"
    for field in ("cpu", "memory", "share_memory"):
        flag, amount = flag_of(field), getattr(options, field) or ""
        if amount.startswith("-"):
            yield flag, f"{amount!r} is negative; write an amount like 2, 500m or 4Gi"
        elif amount:
            yield from _caught(checked, amount, {"format": "quantity"}, flag)
    for resource, amount in options.device:
        if resource == GPU:
            yield "--device", f"{GPU} has a flag of its own; use --gpus"
        elif not (
            validation.is_qualified_name(resource)
            and re.search("/|^hugepages-|^ephemeral-storage$", resource)
        ):
            yield "--device", f"{resource!r} is not a device's name; write one like amd.com/gpu"
        if not re.fullmatch("[0-9]+([KMGTPE]i|[kMGTPE])?", amount):
            yield "--device", f"{amount!r} is not a whole amount; write one like 1 or 2Gi"
    if options.nproc_per_node:
        yield from _caught(check_nproc_per_node, "--nproc-per-node", options.nproc_per_node)
        if dict(options.env).get("PET_NPROC_PER_NODE", options.nproc_per_node) != options.nproc_per_node:
            yield "--nproc-per-node", "differs from --env PET_NPROC_PER_NODE; keep one"


def _placement(options: JobOptions) -> Iterator[Problem]:
    for key, value in options.selector:
        yield from _caught(validation.check_label, "--selector", key, value)
    for key, count in Counter(key for key, _ in set(options.selector)).items():
        if count > 1:
            yield "--selector", f"{key} has {count} values, and a node has one; keep one"
    for text in options.toleration:
        try:
            parse_toleration(text)
        except ValueError as error:
            yield "--toleration", f"{text!r} {error}"
    fields = ("priority", "scheduler", "service_account")
    objects = [(flag_of(field), getattr(options, field)) for field in fields]
    objects.append(("--output", read_output(options.output).claim))
    objects = [each for each in objects if each[1]]
    objects += [("--image-pull-secret", name) for name in options.image_pull_secret]
    objects += [("--data", claim) for claim, _ in options.data]
    for flag, name in objects:
        if not validation.is_dns_name(name):
            yield flag, f"{name!r} cannot be an object's name; use lower-case letters, digits, '-' and '.'"
    if options.host_network and ("k8s.aliyun.com/eni", "true") in options.annotation:
        yield "--hostNetwork", "does nothing with the annotation k8s.aliyun.com/eni=true; keep one"


def _storage(options: JobOptions) -> Iterator[Problem]:
    paths = [("--working-dir", options.working_dir)] if options.working_dir else []
    paths += [("--data", path) for _, path in options.data]
    paths += [
        ("--data-dir", path) for on_node, inside in options.data_dir for path in {on_node, inside or on_node}
    ]
    paths += [("--secret", path) for name, path in options.secret if validation.is_dns_name(name)]
    if (output := read_output(options.output)).claim:
        paths.append(("--output", output.root))
    paths += [("--config-file", file.target) for file in options.config_file]
    relative = [(flag, path) for flag, path in paths if not path.startswith("/") or ".." in path.split("/")]
    for flag, path in relative:
        yield flag, f"{path!r} is not an absolute path; start it with '/', and use no '..'"
    for claim, count in Counter(claim for claim, _ in options.data).items():
        if count > 1:
            yield "--data", f"{claim} is given {count} times; mount it once"
    yield from _config_files(options)

    taken: dict[str, str] = {}
    for flag, path, volume, *_ in () if relative else volumes.mounts(options, token=""):
        path = posixpath.normpath(path)
        if not path.strip("/"):
            yield flag, "would mount a volume over '/'; choose a directory below it"
        elif path in taken:
            yield flag, f"{path} is also the mount point of {taken[path]}; choose another directory"
        elif options.supervised and volume["name"] != volumes.CODE_VOLUME and _is_in_the_agents_way(path):
            yield flag, f"{path} is in the way of a supervised pod's own files; choose another directory"
        taken[path] = flag


def _secrets(options: JobOptions) -> Iterator[Problem]:
    """Yield problems with Secret references. They never echo the value, which may be the secret itself."""
    keys = Counter(key for _, key in options.secret_references if key)
    if not all(
        validation.is_dns_name(name)
        and re.fullmatch(r"(:(?!\.\.?$)[-.\w]{1,253})?", text[len(name) :], re.ASCII)
        for text in options.env_from_secret
        for name in text.split(":")[:1]
    ):
        yield "--env-from-secret", "takes a Secret's name, and never a value; write NAME or NAME:KEY"
    else:
        for key, count in keys.items():
            if count > 1 or key in dict(options.env):
                other = "another Secret" if count > 1 else "--env"
                yield "--env-from-secret", f"{key} is also set by {other}; keep one"
    if not all(validation.is_dns_name(name) and ":" not in path for name, path in options.secret):
        yield "--secret", "takes a Secret's name, and never a value; write NAME:/path"


def _resuming(options: JobOptions) -> Iterator[Problem]:
    source = options.resume_from
    if source and options.fresh:
        yield "--fresh", "starts anew, and --resume-from does not; keep one"
    if source and not (source.isdecimal() or "/" in source or validation.is_dns_name(source)):
        yield (
            "--resume-from",
            f"{source!r} is no step and no job's name; write a path with a slash, as ./PATH",
        )
    yield from _url("--resume-from", source)
    yield from _caught(checked, options.keep_every, {"type": "integer", "minimum": 0}, "--keep-every")


def _url(flag: str, text: str) -> Iterator[Problem]:
    if "://" not in text:
        return
    if not re.match(r"[A-Za-z][\w+:-]*://.*[^/]", text):
        yield flag, "is not a whole URL; write one like s3://bucket/runs"
    # A password may hold slashes, as AWS's keys do. Digits alone before the first are a port.
    elif re.search(r"://[^/]*:(?!\d+/).*@|[?#]", text, re.DOTALL):
        yield (
            flag,
            "has a password or a query, which all could read; use --env-from-secret for credentials",
        )


def _is_in_the_agents_way(path: str) -> bool:
    return any(is_within(path, own) or is_within(own, path) for own in volumes.SUPERVISION_DIRS)


def _supervision(options: JobOptions) -> Iterator[Problem]:
    if options.requirements and not options.supervised:
        yield "--requirements", "is installed by a supervised job's agent; add --supervise"
    if options.hold and not options.supervised:
        yield "--hold", "does nothing without --supervise; add that, or drop this"
    for name, text in options.supervision.items():
        flag, annotation = f"--{name}", PREFIX + name
        if not options.supervised:
            yield flag, "does nothing without --supervise; add that, or drop this"
        elif dict(options.annotation).get(annotation, text) != text:
            yield "--annotation", f"{annotation} is already {text!r} for this job; drop the annotation"
        elif name == "preload" and options.no_warm_start:
            yield flag, "does nothing with --no-warm-start; keep one"
        elif name in PARSERS:
            yield from _caught(PARSERS[name], flag, text)


def _pod_security(options: JobOptions) -> Iterator[Problem]:
    """Yield options that the Pod Security Standard would admit but break. The API server reports the rest."""
    if not options.pod_security:
        return
    mounts = volumes.mounts(options, token="")
    if not options.supervised and any(each.flag == "--logdir" for each in mounts):
        yield (
            "--logdir",
            "needs a node's directory, which the namespace forbids; put it on a claim, or add --supervise",
        )
    if options.pod_security == RESTRICTED and options.sync_mode == "rsync" and not options.sync_image:
        yield "--sync-image", "is needed where the namespace forbids root; name an image that has rsync"


def _config_files(options: JobOptions) -> Iterator[Problem]:
    for target, count in Counter(posixpath.normpath(file.target) for file in options.config_file).items():
        if count > 1:
            yield "--config-file", f"{count} files would be {target}; give each its own path"
        if posixpath.basename(target).startswith(".."):
            yield "--config-file", f"Kubernetes keeps names like {target} for itself; rename it"
    for directory, files in volumes.config_directories(options).items():
        if sum(len(file.content) for file in files) > MAX_CONFIG_BYTES:
            yield (
                "--config-file",
                f"the files for {directory} exceed a ConfigMap's 1 MiB; put them on a --data volume",
            )
