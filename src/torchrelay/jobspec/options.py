"""The arguments of a submission, as given and not yet checked."""

import posixpath
import re
from typing import NamedTuple

from msgspec import Struct

from torchrelay.model.job import SUPERVISE_ANNOTATION

Pairs = list[tuple[str, str]]


class ConfigFile(Struct, frozen=True):
    source: str
    target: str
    """Its path in the container."""
    content: bytes


class JobOptions(Struct, kw_only=True):
    """Each field is named after its flag. Empty text and zero mean that it was not given."""

    name: str = ""
    command: str = ""
    script: list[str] = []
    """`run`'s script and its arguments. They take the command's place, and the job has Workers only."""
    code: list[bytes] = []
    """The packed working folder that goes with a script, a chunk for each Secret."""
    shell: str = "sh"
    working_dir: str = "/root"
    image: str = ""
    image_pull_policy: str = "Always"
    image_pull_secret: list[str] = []
    env: Pairs = []
    annotation: Pairs = []
    label: Pairs = []

    workers: int = 1
    min_workers: int = 0
    """Of an elastic job, whose most is `workers`."""
    nproc_per_node: str = ""
    gpus: int = 0
    cpu: str = ""
    memory: str = ""
    share_memory: str | None = None
    """None is Arena's 2Gi, or in a supervised job the size that the operator chooses."""
    device: Pairs = []
    rdma: bool = False

    data: Pairs = []
    data_dir: Pairs = []
    config_file: list[ConfigFile] = []
    output: str = ""
    requirements: str = ""
    """The file's path in the container."""

    fresh: bool = False
    resume_from: str = ""
    keep_every: int = 0

    env_from_secret: list[str] = []
    secret: Pairs = []
    service_account: str = ""
    pod_security: str = ""
    """No flag: the Pod Security Standard that the namespace was found to enforce."""

    selector: Pairs = []
    toleration: list[str] = []
    priority: str = ""
    scheduler: str = ""
    gang: bool = False
    queue: bool = False
    host_network: bool = False
    host_ipc: bool = False
    host_pid: bool = False

    retry: int | None = None
    """Here zero counts as given: a supervised job's default is another."""
    clean_task_policy: str = "Running"
    running_timeout: int = 0
    ttl_after_finished: int = 0

    sync_mode: str = ""
    sync_source: str = ""
    sync_image: str = ""

    tensorboard: bool = False
    tensorboard_image: str = ""
    logdir: str = ""

    supervise: bool = False
    lost_after: str = ""
    hang_after: str = ""
    save_grace: str = ""
    start_deadline: str = ""
    preload: list[str] = []
    no_warm_start: bool = False

    @property
    def supervised(self) -> bool:
        return self.supervise or dict(self.annotation).get(SUPERVISE_ANNOTATION) == "true"

    @property
    def secret_references(self) -> Pairs:
        """Of `env_from_secret`, each once: a Secret's name, and its key or else nothing."""
        return [text.partition(":")[::2] for text in dict.fromkeys(self.env_from_secret)]

    @property
    def supervision(self) -> dict[str, str]:
        """The supervision flags that were given, less their dashes, each with its annotation's text."""
        texts = {
            "supervise": "true" if self.supervise else None,
            "lost-after": self.lost_after or None,
            "hang-after": self.hang_after or None,
            "save-grace": self.save_grace or None,
            "start-deadline": self.start_deadline or None,
            "preload": ",".join(dict.fromkeys(self.preload)) if self.preload else None,
            "no-warm-start": "true" if self.no_warm_start else None,
        }
        return {flag: text for flag, text in texts.items() if text is not None}


class OutputLocation(NamedTuple):
    claim: str
    root: str
    """A URL, or a path in the container. Each job gets a folder of its name below it."""

    @property
    def is_url(self) -> bool:
        return "://" in self.root

    @property
    def is_folder(self) -> bool:
        return bool(self.root) and not (self.claim or self.is_url)

    def of(self, job_name: str) -> str:
        root = self.root if self.is_url else posixpath.normpath(self.root)
        return f"{root.removesuffix('/')}/{job_name}"


def read_output(text: str) -> OutputLocation:
    if "://" not in text and (claim := re.fullmatch(r"([^/:]+):(.*)", text, re.DOTALL)):
        return OutputLocation(claim[1], claim[2])
    return OutputLocation("", text)
