"""The arguments of a submission, as given and not yet checked."""

from msgspec import Struct

Pairs = list[tuple[str, str]]


class ConfigFile(Struct, frozen=True):
    source: str
    target: str
    """Its path in the container."""
    content: bytes


class Arguments(Struct, kw_only=True):
    """Each field is named after its flag. Empty text and zero mean that it was not given."""

    name: str = ""
    command: str = ""
    shell: str = "sh"
    working_dir: str = "/root"
    image: str = ""
    image_pull_policy: str = "Always"
    image_pull_secret: list[str] = []
    env: Pairs = []
    annotation: Pairs = []
    label: Pairs = []

    workers: int = 1
    nproc_per_node: str = ""
    gpus: int = 0
    cpu: str = ""
    memory: str = ""
    share_memory: str = "2Gi"
    device: Pairs = []
    rdma: bool = False

    data: Pairs = []
    data_dir: Pairs = []
    config_file: list[ConfigFile] = []

    selector: Pairs = []
    toleration: list[str] = []
    priority: str = ""
    scheduler: str = ""
    gang: bool = False
    queue: bool = False
    host_network: bool = False
    host_ipc: bool = False
    host_pid: bool = False

    retry: int = 0
    clean_task_policy: str = "Running"
    running_timeout: int = 0
    ttl_after_finished: int = 0

    sync_mode: str = ""
    sync_source: str = ""
    sync_image: str = ""

    tensorboard: bool = False
    tensorboard_image: str = ""
    logdir: str = ""
