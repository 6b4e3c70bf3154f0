import math
import signal
import sys
from argparse import SUPPRESS, ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable
from typing import Any, NamedTuple

from torchrelay.cli.arguments import assignment, connect, duration, positive_number, whole_number
from torchrelay.cli.output import print_documents
from torchrelay.client.builder import BuiltJob
from torchrelay.client.builder import PyTorchJobBuilder as Builder
from torchrelay.client.cluster import config_maps
from torchrelay.model.errors import InvalidArguments, InvalidJob, TorchrelayError


class Flag(NamedTuple):
    names: tuple[str, ...]
    setter: Callable[..., Builder]
    metavar: str | None
    """None for a switch."""
    help: str
    convert: Callable[[str], Any] = str
    repeats: bool = False


def _seconds(text: str) -> int:
    return math.ceil(duration(text))


def _entry(text: str) -> dict[str, str]:
    return dict([assignment(text)])


def _path_pair(text: str) -> dict[str, str]:
    source, _, target = text.partition(":")
    if not source or text.endswith(":"):
        raise ArgumentTypeError(f"{text!r} is not of the form SOURCE:/PATH")
    return {source: target}


FLAGS = {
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
        Flag(
            ("--workers",),
            Builder.worker_count,
            "N",
            "pods, the Master included (default: 1)",
            positive_number,
        ),
        Flag(("--nproc-per-node",), Builder.nproc_per_node, "P", "for torchrun: a number, auto, cpu or gpu"),
        Flag(("--gpus",), Builder.gpu_count, "N", "default: 0", whole_number),
        Flag(("--cpu",), Builder.cpu, "AMOUNT", "such as 4 or 500m"),
        Flag(("--memory",), Builder.memory, "AMOUNT", "such as 8Gi"),
        Flag(("--share-memory",), Builder.share_memory, "AMOUNT", "the size of /dev/shm (default: 2Gi)"),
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
        Flag(("--retry",), Builder.retry, "N", "the backoff limit (default: 0)", whole_number),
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
_REGISTRY_FLAGS = ("--model-name", "--model-source")


def add_flags(parser: ArgumentParser) -> None:
    parser.usage = "%(prog)s --name NAME --image IMAGE [flags] COMMAND..."
    parser.add_argument("words", metavar="COMMAND", nargs="*", help="joined by spaces, and run by the shell")
    parser.add_argument("--dry-run", action="store_true", help="print the objects and create nothing")
    for title, flags in FLAGS.items():
        group = parser.add_argument_group(title)
        for flag in flags:
            takes_value: dict[str, Any] = {"action": "append", "metavar": flag.metavar}
            kind = takes_value if flag.metavar else {"action": "store_true"}
            text = f"{flag.help} (repeatable)".lstrip() if flag.repeats else flag.help
            group.add_argument(*flag.names, dest=flag.setter.__name__, help=text, **kind)
    for name in _REGISTRY_FLAGS:
        parser.add_argument(name, dest=name, help=SUPPRESS)


def execute(arguments: Namespace) -> None:
    if given := [name for name in _REGISTRY_FLAGS if getattr(arguments, name)]:
        raise TorchrelayError(
            f"{given[0]} needs Arena's model registry; drop it, and use MLflow from the script"
        )
    job = build(arguments)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that what is half-made is removed.
    manifest = connect(arguments).submit(job, dry_run=arguments.dry_run)
    if arguments.dry_run:
        print_documents([manifest, *config_maps.render(manifest, job.files)])
        return
    print(
        f"pytorchjob.kubeflow.org/{job.name} created",
        *(f"configmap/{name} created" for name in job.files),
        sep="\n",
    )
    if arguments.loglevel not in ("warn", "error"):
        sys.stdout.flush()
        hint = f"arena get {job.name} --type pytorchjob -n {manifest['metadata']['namespace']}"
        hint += " --local" if arguments.local else ""
        print(f"INFO[0000] The Job {job.name} has been submitted successfully", file=sys.stderr)
        print(f"INFO[0000] You can run `{hint}` to check the job status", file=sys.stderr)


def build(arguments: Namespace) -> BuiltJob:
    """Raises InvalidArguments with what could not be read and what the builder refuses, together."""
    builder, problems = Builder().command(arguments.words), []
    for flag in (flag for flags in FLAGS.values() for flag in flags):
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
