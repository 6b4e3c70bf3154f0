"""The flags that describe a job, for `submit` and `run`. Each is one of the builder's setters."""

import math
from argparse import SUPPRESS, ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from torchrelay.cli.arguments import assignment, duration, positive_number, whole_number
from torchrelay.jobspec.builder import BuiltJob
from torchrelay.jobspec.builder import PyTorchJobBuilder as Builder
from torchrelay.model.errors import InvalidArguments, InvalidJob, TorchrelayError


class Flag(NamedTuple):
    names: tuple[str, ...]
    setter: Callable[..., Builder]
    metavar: str | None
    """None for a switch."""
    help: str
    convert: Callable[[str], Any] = str
    repeats: bool = False

    @property
    def separator(self) -> str:
        """Between the key and the value, if it takes entries."""
        return "=" if self.convert is _entry else ":" if self.convert in (_path_pair, _secret_mount) else ""


Table = dict[str, list[Flag]]
"""By the title of their group in the help."""


def _size(text: str) -> int:
    if ":" in text:
        raise ArgumentTypeError(f"{text!r} is a range, which only 'run' takes; give one number")
    return positive_number(text)


def _seconds(text: str) -> int:
    return math.ceil(duration(text))


def _source(text: str) -> str:
    if not text:  # As from a shell variable that is not set.
        raise ArgumentTypeError("is empty; give a step, a path, a URL or a job's name")
    return text


def _entry(text: str) -> dict[str, str]:
    return dict([assignment(text)])


def _path_pair(text: str) -> dict[str, str]:
    source, _, target = text.partition(":")
    if not source or text.endswith(":"):
        raise ArgumentTypeError(f"{text!r} is not of the form SOURCE:/PATH")
    return {source: target}


def _secret_mount(text: str) -> dict[str, str]:
    name, _, path = text.partition(":")
    if not path.startswith("/"):
        raise ArgumentTypeError("takes a Secret's name, and never a value; write NAME:/path")
    return {name: path}


FLAGS: Table = {
    "the job": [
        Flag(("--name",), Builder.name, "NAME", "required"),
        Flag(("--image",), Builder.image, "IMAGE", "required"),
        Flag(("--image-pull-policy",), Builder.image_pull_policy, "POLICY", "default: Always"),
        Flag(("--image-pull-secret",), Builder.image_pull_secrets, "NAME", "", repeats=True),
        Flag(("--shell",), Builder.shell, "SHELL", "what runs COMMAND (default: sh)"),
        Flag(("--working-dir", "--workingDir"), Builder.working_dir, "PATH", "default: /root"),
        Flag(("-e", "--env"), Builder.envs, "KEY=VALUE", "", _entry, repeats=True),
        Flag(("-a", "--annotation"), Builder.annotations, "KEY=VALUE", "", _entry, repeats=True),
        Flag(("-l", "--label"), Builder.labels, "KEY=VALUE", "", _entry, repeats=True),
    ],
    "resources of each pod": [
        Flag(("--workers",), Builder.worker_count, "N", "pods, the Master included (default: 1)", _size),
        Flag(("--nproc-per-node",), Builder.nproc_per_node, "P", "for torchrun: a number, auto, cpu or gpu"),
        Flag(("--gpus",), Builder.gpu_count, "N", "default: 0", whole_number),
        Flag(("--cpu",), Builder.cpu, "AMOUNT", "such as 4 or 500m"),
        Flag(("--memory",), Builder.memory, "AMOUNT", "such as 8Gi"),
        Flag(
            ("--share-memory",),
            Builder.share_memory,
            "AMOUNT",
            "the size of /dev/shm (default: 2Gi, for each rank if supervised)",
        ),
        Flag(("--device",), Builder.devices, "RESOURCE=N", "such as amd.com/gpu=1", _entry, repeats=True),
        Flag(("--rdma",), Builder.enable_rdma, None, "request an RDMA device"),
    ],
    "code and data": [
        Flag(("--sync-mode", "--syncMode"), Builder.sync_mode, "git|rsync", "fetch code to WORKING-DIR/code"),
        Flag(("--sync-source", "--syncSource"), Builder.sync_source, "ADDRESS", "where from"),
        Flag(
            ("--sync-image", "--syncImage"),
            Builder.sync_image,
            "IMAGE",
            "a git-sync image, or one with rsync",
        ),
        Flag(("-d", "--data"), Builder.datas, "PVC:/PATH", "mount a claim", _path_pair, repeats=True),
        Flag(
            ("--data-dir", "--dataDir"),
            Builder.data_dirs,
            "/HOST[:/PATH]",
            "a node's folder",
            _path_pair,
            repeats=True,
        ),
        Flag(
            ("--config-file",),
            Builder.config_files,
            "FILE[:/PATH]",
            "ship a local file",
            _path_pair,
            repeats=True,
        ),
        Flag(("--output",), Builder.output, "PVC:/PATH|URL", "the job's TORCHRELAY_OUTPUT is NAME below it"),
        Flag(("--requirements",), Builder.requirements, "FILE", "pip installs it in each supervised pod"),
    ],
    "checkpoints of a Session or a callback (other scripts ignore these)": [
        Flag(("--fresh",), Builder.fresh, None, "start anew, and leave older checkpoints as they are"),
        Flag(
            ("--resume-from",),
            Builder.resume_from,
            "STEP|PATH|URL|JOB",
            "start from that checkpoint",
            _source,
        ),
        Flag(
            ("--keep-every",),
            Builder.keep_every,
            "STEPS",
            "save at each multiple, and never prune that",
            positive_number,
        ),
    ],
    "secrets, by reference": [
        Flag(("--env-from-secret",), Builder.env_from_secrets, "NAME[:KEY]", "as variables", repeats=True),
        Flag(
            ("--secret",), Builder.secrets, "NAME:/PATH", "as files in a folder", _secret_mount, repeats=True
        ),
        Flag(("--service-account",), Builder.service_account, "NAME", "the pods' identity"),
    ],
    "placement": [
        Flag(
            ("--selector",), Builder.node_selectors, "KEY=VALUE", "a label of the nodes", _entry, repeats=True
        ),
        Flag(
            ("--toleration",), Builder.tolerations, "SPEC", "key=value:effect,operator, or all", repeats=True
        ),
        Flag(("-p", "--priority"), Builder.priority, "CLASS", "a priority class"),
        Flag(("--scheduler",), Builder.scheduler, "NAME", "another scheduler than the default"),
        Flag(("--gang",), Builder.enable_gang, None, "label the pods as a group for a coscheduler"),
        Flag(("--queue",), Builder.enable_queue, None, "hold the job until kube-queue admits it"),
        Flag(("--hostNetwork",), Builder.enable_host_network, None, "use the node's network"),
        Flag(("--hostIPC",), Builder.enable_host_ipc, None, "use the node's IPC namespace"),
        Flag(("--hostPID",), Builder.enable_host_pid, None, "use the node's process namespace"),
    ],
    "the end of the job": [
        Flag(("--retry",), Builder.retry, "N", "the backoff limit (default: 0; supervised, 3)", whole_number),
        Flag(("--clean-task-policy",), Builder.clean_pod_policy, "POLICY", "None, Running (default) or All"),
        Flag(
            ("--running-timeout",),
            Builder.active_deadline_seconds,
            "DURATION",
            "fail after this long",
            _seconds,
        ),
        Flag(
            ("--ttl-after-finished",),
            Builder.ttl_seconds_after_finished,
            "DURATION",
            "then delete the job",
            _seconds,
        ),
    ],
    "supervision": [
        Flag(("--supervise",), Builder.supervise, None, "restart ranks in place; the flags below need it"),
        Flag(("--lost-after",), Builder.lost_after, "DURATION", "replace a pod this silent (default: 15s)"),
        Flag(("--hang-after",), Builder.hang_after, "DURATION", "restart after this long with no progress"),
        Flag(("--save-grace",), Builder.save_grace, "DURATION", "time to save before a stop (default: 120s)"),
        Flag(("--start-deadline",), Builder.start_deadline, "DURATION", "time for the pods to assemble"),
        Flag(("--preload",), Builder.preload, "MODULE", "import it before ranks are forked", repeats=True),
        Flag(("--no-warm-start",), Builder.no_warm_start, None, "start each rank in a new interpreter"),
    ],
    "TensorBoard": [
        Flag(("--tensorboard",), Builder.enable_tensorboard, None, "serve --logdir until the job is deleted"),
        Flag(
            ("--tensorboard-image", "--tensorboardImage"),
            Builder.tensorboard_image,
            "IMAGE",
            "one that has it",
        ),
        Flag(("--logdir",), Builder.log_dir, "PATH", "default: /training_logs"),
    ],
}
REFUSED = dict.fromkeys(
    ("--model-name", "--model-source"),
    "needs Arena's model registry; drop it, and use MLflow from the script",
)
"""Flags that are known only so that the error can say why they cannot be given."""


def add_job_flags(parser: ArgumentParser, table: Table, refused: Mapping[str, str]) -> None:
    for title, flags in table.items():
        group = parser.add_argument_group(title)
        for flag in flags:
            takes_value: dict[str, Any] = {"action": "append", "metavar": flag.metavar}
            kind = takes_value if flag.metavar else {"action": "store_true"}
            text = f"{flag.help} (repeatable)".lstrip() if flag.repeats else flag.help
            group.add_argument(*flag.names, dest=flag.setter.__name__, help=text, **kind)
    for name in refused:
        parser.add_argument(name, dest=name, help=SUPPRESS)


def check_refused(arguments: Namespace, refused: Mapping[str, str]) -> None:
    for name, reason in refused.items():
        if getattr(arguments, name):
            raise TorchrelayError(f"{name} {reason}")


def build_job(builder: Builder, arguments: Namespace, table: Table) -> BuiltJob:
    """Raises InvalidArguments with what could not be read and what the builder refuses, together."""
    problems = []
    for flag in (flag for flags in table.values() for flag in flags):
        given = getattr(arguments, flag.setter.__name__)
        if given is True:
            flag.setter(builder)
        elif given:
            # Of a flag that takes one value the last counts, even if it is empty.
            for text in given if flag.repeats else given[-1:]:
                try:
                    flag.setter(builder, flag.convert(text))
                except ArgumentTypeError as error:
                    problems.append(
                        InvalidJob(next(name for name in flag.names if name[1] == "-"), str(error))
                    )
    try:
        job = builder.build()
    except InvalidArguments as error:
        raise InvalidArguments(problems + error.problems) from None
    if problems:
        raise InvalidArguments(problems)
    return job
