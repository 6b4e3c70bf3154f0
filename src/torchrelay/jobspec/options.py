"""The options of `submit`, `run` and the builders, each declared once as a field of `JobOptions`.

The command line's flags, their help and the keys of `[tool.torchrelay]` are generated from the declarations.
An option with a `variable` reaches the ranks with no further code, and one in the SUPERVISION group becomes
the annotation that `model.options` reads. `manifest` applies the others.
"""

import posixpath
import re
from typing import Annotated, Literal, NamedTuple, TypeAlias, get_args, get_origin

from msgspec import Struct, structs

from torchrelay.dialects.schema import MAX_REPLICAS, MAX_SECONDS
from torchrelay.model.job import SUPERVISE_ANNOTATION
from torchrelay.protocol.stored_files import StoredFile
from torchrelay.protocol.variables import (
    FRESH_VARIABLE,
    HOLD_VARIABLE,
    KEEP_EVERY_VARIABLE,
    OUTPUT_VARIABLE,
    REQUIREMENTS_VARIABLE,
    RESUME_FROM_VARIABLE,
    SECRETS_VARIABLE,
)

OUTPUT_REFERENCE = f"$({OUTPUT_VARIABLE})"

Pairs = list[tuple[str, str]]
Syntax: TypeAlias = Literal[
    "text", "count", "positive", "size", "seconds", "source", "key=value", "paths", "secret"
]

# The groups of flags, by their titles in the help.
JOB = "the job"
RESOURCES = "resources of each pod"
DATA = "code and data"
CHECKPOINTS = "checkpoints of a Session or a callback (other scripts ignore these)"
SECRETS = "secrets, by reference"
PLACEMENT = "placement"
ENDING = "the end of the job"
SUPERVISION = "supervision"
TENSORBOARD = "TensorBoard"


class Option(NamedTuple):
    """How a field of `JobOptions` is given on the command line, and what it does by default."""

    group: str
    usage: str
    """Its flags, and then the metavar unless it is a switch."""
    help: str = ""
    syntax: Syntax = "text"
    """How the command line parses a value."""
    maximum: int | None = None
    variable: str = ""
    """The environment variable that passes it to the ranks, if any."""

    @property
    def flags(self) -> tuple[str, ...]:
        return tuple(word for word in self.usage.split() if word.startswith("-"))

    @property
    def metavar(self) -> str | None:
        return next((word for word in self.usage.split() if not word.startswith("-")), None)


class ConfigFile(Struct, frozen=True):
    source: str
    target: str
    """Its path in the container."""
    content: bytes


class JobOptions(Struct, kw_only=True):
    """A job's options, as given and not yet checked. An empty string or zero means that one was not given."""

    name: Annotated[str, Option(JOB, "--name NAME", "required")] = ""
    image: Annotated[str, Option(JOB, "--image IMAGE", "required")] = ""
    image_pull_policy: Annotated[str, Option(JOB, "--image-pull-policy POLICY", "default: Always")] = "Always"
    image_pull_secret: Annotated[list[str], Option(JOB, "--image-pull-secret NAME")] = []
    command: str = ""
    script: list[str] = []
    """The words of `run`'s command, which no shell reads. With them the job has Workers only."""
    script_at: int | None = None
    """Which of them is a file that must be shipped, if any."""
    stored_files: list[StoredFile] = []
    """The files of a large project that go by way of the output, and not in `code`."""
    left_out: list[str] = []
    """The files and directories of the project that were not shipped."""
    code: list[bytes] = []
    """The archive of the script's working directory, in one chunk for each Secret."""
    shell: Annotated[str, Option(JOB, "--shell SHELL", "what runs COMMAND (default: sh)")] = "sh"
    working_dir: Annotated[str, Option(JOB, "--working-dir --workingDir PATH", "default: /root")] = "/root"
    env: Annotated[Pairs, Option(JOB, "-e --env KEY=VALUE", syntax="key=value")] = []
    annotation: Annotated[Pairs, Option(JOB, "-a --annotation KEY=VALUE", syntax="key=value")] = []
    label: Annotated[Pairs, Option(JOB, "-l --label KEY=VALUE", syntax="key=value")] = []

    workers: Annotated[
        int, Option(RESOURCES, "--workers N", "pods, the Master included (default: 1)", "size", MAX_REPLICAS)
    ] = 1
    min_workers: int = 0
    """The minimum size of an elastic job, whose maximum is `workers`."""
    nproc_per_node: Annotated[
        str, Option(RESOURCES, "--nproc-per-node P", "for torchrun: a number, auto, cpu or gpu")
    ] = ""
    gpus: Annotated[int, Option(RESOURCES, "--gpus N", "default: 0", "count", maximum=1024)] = 0
    cpu: Annotated[str, Option(RESOURCES, "--cpu AMOUNT", "such as 4 or 500m")] = ""
    memory: Annotated[str, Option(RESOURCES, "--memory AMOUNT", "such as 8Gi")] = ""
    share_memory: Annotated[
        str | None,
        Option(
            RESOURCES,
            "--share-memory AMOUNT",
            "the size of /dev/shm (default: 2Gi, for each rank with run or --supervise)",
        ),
    ] = None
    device: Annotated[
        Pairs, Option(RESOURCES, "--device RESOURCE=N", "such as amd.com/gpu=1", "key=value")
    ] = []
    rdma: Annotated[bool, Option(RESOURCES, "--rdma", "request an RDMA device")] = False

    sync_mode: Annotated[
        str, Option(DATA, "--sync-mode --syncMode git|rsync", "fetch code to WORKING-DIR/code")
    ] = ""
    sync_source: Annotated[str, Option(DATA, "--sync-source --syncSource ADDRESS", "where from")] = ""
    sync_image: Annotated[
        str, Option(DATA, "--sync-image --syncImage IMAGE", "a git-sync image, or one with rsync")
    ] = ""
    data: Annotated[Pairs, Option(DATA, "-d --data PVC:/PATH", "mount a claim", "paths")] = []
    data_dir: Annotated[
        Pairs, Option(DATA, "--data-dir --dataDir /HOST[:/PATH]", "mount a node's directory", "paths")
    ] = []
    config_file: Annotated[
        list[ConfigFile], Option(DATA, "--config-file FILE[:/PATH]", "ship a local file", "paths")
    ] = []
    output: Annotated[
        str, Option(DATA, "--output PVC:/PATH|URL", "keep checkpoints and results in its subdirectory NAME")
    ] = ""
    requirements: Annotated[
        str,
        Option(
            DATA,
            "--requirements FILE",
            "pip installs it in each supervised pod",
            variable=REQUIREMENTS_VARIABLE,
        ),
    ] = ""
    """Once the job is built, this is the file's path in the container."""

    fresh: Annotated[
        bool,
        Option(
            CHECKPOINTS,
            "--fresh",
            "start anew, and leave older checkpoints as they are",
            variable=FRESH_VARIABLE,
        ),
    ] = False
    resume_from: Annotated[
        str,
        Option(
            CHECKPOINTS,
            "--resume-from STEP|PATH|URL|JOB",
            "start from that checkpoint",
            "source",
            variable=RESUME_FROM_VARIABLE,
        ),
    ] = ""
    keep_every: Annotated[
        int,
        Option(
            CHECKPOINTS,
            "--keep-every STEPS",
            "keep a permanent checkpoint every STEPS steps",
            "positive",
            variable=KEEP_EVERY_VARIABLE,
        ),
    ] = 0

    env_from_secret: Annotated[
        list[str], Option(SECRETS, "--env-from-secret NAME[:KEY]", "as environment variables")
    ] = []
    secret: Annotated[Pairs, Option(SECRETS, "--secret NAME:/PATH", "as files in a directory", "secret")] = []
    service_account: Annotated[str, Option(SECRETS, "--service-account NAME", "the pods' identity")] = ""
    pod_security: str = ""
    """The Pod Security Standard that the namespace was found to enforce."""

    selector: Annotated[
        Pairs, Option(PLACEMENT, "--selector KEY=VALUE", "a label of the nodes", "key=value")
    ] = []
    toleration: Annotated[
        list[str], Option(PLACEMENT, "--toleration SPEC", "key=value:effect,operator, or all")
    ] = []
    priority: Annotated[str, Option(PLACEMENT, "-p --priority CLASS", "a priority class")] = ""
    scheduler: Annotated[str, Option(PLACEMENT, "--scheduler NAME", "another scheduler than the default")] = (
        ""
    )
    gang: Annotated[bool, Option(PLACEMENT, "--gang", "label the pods as a group for a coscheduler")] = False
    queue: Annotated[bool, Option(PLACEMENT, "--queue", "hold the job until kube-queue admits it")] = False
    host_network: Annotated[bool, Option(PLACEMENT, "--hostNetwork", "use the node's network")] = False
    host_ipc: Annotated[bool, Option(PLACEMENT, "--hostIPC", "use the node's IPC namespace")] = False
    host_pid: Annotated[bool, Option(PLACEMENT, "--hostPID", "use the node's process namespace")] = False

    retry: Annotated[
        int | None,
        Option(ENDING, "--retry N", "the backoff limit (default: 0; supervised, 3)", "count", MAX_SECONDS),
    ] = None
    """Zero counts as given here, since a supervised job has another default."""
    clean_task_policy: Annotated[
        str, Option(ENDING, "--clean-task-policy POLICY", "None, Running (default) or All")
    ] = "Running"
    hold: Annotated[
        int,
        Option(
            ENDING,
            "--hold DURATION",
            "keep a supervised rank that raises an exception for 'debug' this long",
            "seconds",
            MAX_SECONDS,
            HOLD_VARIABLE,
        ),
    ] = 0
    running_timeout: Annotated[
        int, Option(ENDING, "--running-timeout DURATION", "fail after this long", "seconds", MAX_SECONDS)
    ] = 0
    ttl_after_finished: Annotated[
        int, Option(ENDING, "--ttl-after-finished DURATION", "then delete the job", "seconds", MAX_SECONDS)
    ] = 0

    supervise: Annotated[
        bool, Option(SUPERVISION, "--supervise", "restart ranks in place; the flags below need it")
    ] = False
    lost_after: Annotated[
        str,
        Option(
            SUPERVISION,
            "--lost-after DURATION",
            "heartbeat timeout, after which a pod is replaced (default: 15s)",
        ),
    ] = ""
    hang_after: Annotated[
        str,
        Option(
            SUPERVISION, "--hang-after DURATION", "restart after this long with no progress (default: off)"
        ),
    ] = ""
    save_grace: Annotated[
        str, Option(SUPERVISION, "--save-grace DURATION", "time to save before a stop (default: 120s)")
    ] = ""
    start_deadline: Annotated[
        str, Option(SUPERVISION, "--start-deadline DURATION", "time limit for all pods to become ready")
    ] = ""
    spares: Annotated[
        int,
        Option(
            SUPERVISION, "--spares N", "more pods, which wait to replace a lost one", "count", MAX_REPLICAS
        ),
    ] = 0
    preload: Annotated[
        list[str], Option(SUPERVISION, "--preload MODULE", "import it before ranks are forked")
    ] = []
    no_warm_start: Annotated[
        bool, Option(SUPERVISION, "--no-warm-start", "start each rank in a new interpreter")
    ] = False

    tensorboard: Annotated[
        bool, Option(TENSORBOARD, "--tensorboard", "serve --logdir until the job is deleted")
    ] = False
    tensorboard_image: Annotated[
        str,
        Option(
            TENSORBOARD, "--tensorboard-image --tensorboardImage IMAGE", "the image that runs TensorBoard"
        ),
    ] = ""
    logdir: Annotated[str, Option(TENSORBOARD, "--logdir PATH", "default: /training_logs")] = ""

    @property
    def supervised(self) -> bool:
        return self.supervise or dict(self.annotation).get(SUPERVISE_ANNOTATION) == "true"

    @property
    def has_output(self) -> bool:
        return bool(self.output or dict(self.env).get(OUTPUT_VARIABLE))

    @property
    def secret_references(self) -> Pairs:
        """Return the distinct entries of `env_from_secret` as a Secret's name and a key, which may be ""."""
        return [text.partition(":")[::2] for text in dict.fromkeys(self.env_from_secret)]

    @property
    def supervision(self) -> dict[str, str]:
        """Return the annotations for the supervision options that were given, without their prefix."""
        given = {name: getattr(self, name) for name, option in OPTIONS.items() if option.group == SUPERVISION}
        return {name.replace("_", "-"): _as_text(value, "true") for name, value in given.items() if value}

    @property
    def variables(self) -> dict[str, str]:
        """Return the TORCHRELAY_* environment variables that the options set."""
        secrets = [*(key for _, key in self.secret_references if key), *(path for _, path in self.secret)]
        given = {
            OUTPUT_VARIABLE: self.output and read_output(self.output).of(self.name),
            **{option.variable: getattr(self, name) for name, option in OPTIONS.items() if option.variable},
            SECRETS_VARIABLE: ":".join(secrets) if self.supervised else "",
        }
        return {variable: _as_text(value, "1") for variable, value in given.items() if value}


OPTIONS: dict[str, Option] = {
    field.name: get_args(field.type)[1]
    for field in structs.fields(JobOptions)
    if get_origin(field.type) is Annotated
}
"""The declarations by field name, in the order of the help."""


SUBMIT_ONLY = ("shell", "sync_mode", "sync_source", "sync_image", "supervise")


def flag_of(field: str) -> str:
    """Return what a message calls a field of `JobOptions`: its long flag, or `COMMAND`."""
    if field in OPTIONS:
        return next(flag for flag in OPTIONS[field].flags if flag.startswith("--"))
    return {"command": "COMMAND", "script": "COMMAND", "min_workers": "--workers"}.get(field, field)


def _as_text(value: object, true: str) -> str:
    if isinstance(value, list):
        return ",".join(dict.fromkeys(value))
    return true if value is True else str(value)


class OutputLocation(NamedTuple):
    """What `--output` names: `PVC:/path`, a URL or a directory."""

    claim: str
    root: str
    """A URL, or a path in the container. Each job gets a directory of its own name below it."""

    @property
    def is_url(self) -> bool:
        return "://" in self.root

    @property
    def is_folder(self) -> bool:
        return bool(self.root) and not (self.claim or self.is_url)

    def of(self, job_name: str) -> str:
        """Return the job's own directory or URL."""
        root = self.root if self.is_url else posixpath.normpath(self.root)
        return f"{root.removesuffix('/')}/{job_name}"


def read_output(text: str) -> OutputLocation:
    if "://" not in text and (claim := re.fullmatch(r"([^/:]+):(.*)", text, re.DOTALL)):
        return OutputLocation(claim[1], claim[2])
    return OutputLocation("", text)
