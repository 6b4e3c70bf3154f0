"""What supervision adds to a pod, and the Secret that brings the agent into it."""

import re
import shlex
from base64 import b64encode
from dataclasses import replace

from torchrelay.dialects.expansion import literal
from torchrelay.dialects.output import record_location
from torchrelay.dialects.registry import DIALECTS
from torchrelay.model.job import GPU, Job, Role, is_persistent, is_within, resolve_logdir
from torchrelay.model.meta import Manifest
from torchrelay.plan.hooks import hooks_for
from torchrelay.plan.render.common import owned_metadata
from torchrelay.plan.types import PlannerConfig
from torchrelay.protocol import launch
from torchrelay.protocol.variables import SECRET_PREFIX, SECRETS_VARIABLE

COORDINATOR_LABEL = "torchrelay/coordinator"
ROUND_LABEL = "torchrelay/round"

AGENT_DIR = "/torchrelay/agent"
SCRATCH_DIR = "/torchrelay/run"

_SHARED_GIB_PER_RANK = 2
_FIND_PYTHON = """\
for python in python3 python ""; do command -v "$python" >/dev/null && break; done
if [ -z "$python" ]; then
  echo "the image has no python3 or python on its PATH; add one of 3.8 or later" |
    tee /dev/termination-log >&2
  exit 127
fi
${1+exec} "$python" "$@\""""
"""Katib appends the arguments to this script, and then a command of its own, which `exec` would skip."""


def agent_settings(
    job: Job, config: PlannerConfig, *, scratch: str, gpus: int | None, cores: int = 0
) -> launch.AgentSettings:
    settings = launch.AgentSettings(
        job_uid=job.metadata.uid,
        host=config.coordinator.host,
        port=config.coordinator.port,
        fingerprint=config.coordinator.fingerprint,
        scratch=scratch,
        nproc_per_node=job.nproc_per_node or "",
        gpus=gpus or 0,
        counts_gpus=gpus is None,
        cores=cores,
        grace_seconds=job.save_grace,
        warm_start=not job.options.no_warm_start,
        preload=list(job.options.preload),
    )
    return hooks_for(job).renderer.complete_agent_settings(job, settings)


def agent_command(role: Role | None) -> list[str]:
    """Return the command that runs the agent's bundle in a role's pod, or in any pod if `role` is None.

    If the role's own command is Python, that one is used, and the image needs no shell.
    """
    program = role.main_container["command"][0] if role else ""
    is_python = re.fullmatch(r"([-./\w]*/)?python[0-9.]*", program)
    python = [program] if is_python else ["sh", "-c", _FIND_PYTHON, ""]
    return [*python, f"{AGENT_DIR}/{launch.BUNDLE_FILE}"]


def agent_volume(job: Job) -> Manifest:
    return {
        "name": "torchrelay-agent",
        "secret": {"secretName": _secret_name(job, job.status.supervision_state.credential)},
    }


def supervised_spec(job: Job, role: Role, config: PlannerConfig, spec: Manifest, name: str) -> Manifest:
    """Return a cluster pod's spec with the agent wrapped around its command.

    The user's arguments stay in the container's spec, so the kubelet still expands their variables.
    """
    main = next(each for each in spec["containers"] if each["name"] == role.main_name)
    mounts = main.get("volumeMounts", [])
    added = [
        (agent_volume(job), AGENT_DIR),
        ({"name": "torchrelay-run", "emptyDir": {}}, SCRATCH_DIR),
    ]
    if not spec.get("hostIPC") and all(each["mountPath"].rstrip("/") != "/dev/shm" for each in mounts):
        memory = {"medium": "Memory", "sizeLimit": shared_memory_size(job, role)}
        added.append(({"name": "torchrelay-shm", "emptyDir": memory}, "/dev/shm"))

    volumes = spec.get("volumes", [])
    lasting = {each["name"] for each in volumes if is_persistent(each)}
    durable = ":".join(each["mountPath"] for each in mounts if each["name"] in lasting)
    settings = agent_settings(job, config, scratch=SCRATCH_DIR, gpus=trainer_devices(role))
    if record := record_location(job, role):
        settings = replace(settings, record=record, pod_name=name)
    if mirrors_logs(job):
        settings = replace(settings, logdir=log_location(job)[0], log_receiver=job.tensorboard_name)
    words = [literal(settings.as_argument()), *main["command"], *main.get("args", ())]
    words, argument_variables = (
        _in_variables(words) if job.status.supervision_state.arguments_in_variables else (words, [])
    )
    wrapped = {key: value for key, value in main.items() if key != "args"} | {
        "command": [*agent_command(role), "supervise", *words],
        "env": [
            *main.get("env", ()),
            {"name": launch.POD_UID_VARIABLE, "valueFrom": {"fieldRef": {"fieldPath": "metadata.uid"}}},
            {"name": launch.SAVE_GRACE_VARIABLE, "value": str(job.save_grace)},
            {"name": launch.DURABLE_VARIABLE, "value": literal(durable)},
            *argument_variables,
        ],
        "volumeMounts": [*mounts, *({"name": volume["name"], "mountPath": path} for volume, path in added)],
    }
    return spec | {
        "containers": [wrapped if each is main else each for each in spec["containers"]],
        "volumes": [*volumes, *(volume for volume, _ in added)],
        "terminationGracePeriodSeconds": job.save_grace,
    }


def shared_memory_size(job: Job, role: Role) -> str:
    """Return the default size of a pod's /dev/shm. Each rank's DataLoader passes its batches through it."""
    variables = {each["name"]: each.get("value") for each in role.main_container.get("env", ())}
    wanted = str(job.nproc_per_node or variables.get("PET_NPROC_PER_NODE"))
    ranks = int(wanted) if re.fullmatch(r"[0-9]{1,4}", wanted) else role.gpus
    return f"{_SHARED_GIB_PER_RANK * max(ranks, 1)}Gi"


def render_secret(job: Job, credential: str, files: dict[str, bytes]) -> Manifest:
    labels = DIALECTS[job.api_version].job_labels(job.name)
    return {
        "apiVersion": "v1",
        "kind": "Secret",
        "metadata": owned_metadata(job, _secret_name(job, credential), labels),
        "immutable": True,
        "data": {name: b64encode(content).decode() for name, content in files.items()},
    }


def _in_variables(words: list[str]) -> tuple[list[str], list[Manifest]]:
    """Replace each word that needs quoting by the name of a variable, and return those variables too.

    Katib's webhook joins a container's command with spaces, unquoted, and hands it to a shell.
    A `$(NAME)` alone is left in the command, where it also sees the variables that a webhook appends.
    """
    names = {
        index: f"{launch.ARGUMENT_PREFIX}{index}"
        for index, word in enumerate(words)
        if shlex.quote(bare := re.sub(r"\$\(\w+\)", "x", word)) != bare
    }
    variables = [{"name": name, "value": words[index]} for index, name in names.items()]
    return [names.get(index, word) for index, word in enumerate(words)], variables


def _secret_name(job: Job, credential: str) -> str:
    return f"{job.name}-agent-{credential[:8]}"


def log_location(job: Job) -> tuple[str, list[Manifest]]:
    """Return TensorBoard's log directory, and the chief's mount that holds it, if any does."""
    trainer = job.chief.role.main_container
    logdir = resolve_logdir(job.logdir or "", trainer.get("workingDir", "/"))
    mounts = [each for each in trainer.get("volumeMounts", ()) if is_within(logdir, each["mountPath"])]
    return logdir, sorted(mounts, key=lambda each: len(each["mountPath"]))[-1:]


def mirrors_logs(job: Job) -> bool:
    """Return whether agents must send TensorBoard the logs, as it cannot mount their emptyDir."""
    state = job.status.supervision_state
    # An agent too old for its arguments to be in variables has no receiver either.
    has_receiver = state.arguments_in_variables and hooks_for(job).renderer.can_mirror_logs
    if job.logdir is None or not has_receiver:
        return False
    mounted = {each["name"] for each in log_location(job)[1]}
    volumes = job.chief.role.pod_spec.get("volumes", ())
    return any(each["name"] in mounted and "emptyDir" in each for each in volumes)


_OWN_MOUNTS = "/torchrelay/"
"""Mounts below this are not redacted: shipped code is in Secrets too, and tracebacks must show it."""


def with_secret_names(container: Manifest, pod_spec: Manifest) -> Manifest:
    """Return the container with its secret variables and mounts listed for the agent. It is idempotent.

    The agent redacts their values from the job's status. The keys of a whole Secret are not known, so that is
    imported a second time, under a prefix.
    """
    variables, sources = container.get("env", []), container.get("envFrom", [])
    volumes = {each["name"] for each in pod_spec.get("volumes", ()) if _holds_secrets(each)}
    names = [
        *(
            name
            for each in variables
            if each["name"] == SECRETS_VARIABLE
            for name in each.get("value", "").split(":")
        ),
        *(literal(each["name"]) for each in variables if "secretKeyRef" in each.get("valueFrom", ())),
        *(
            literal(each["mountPath"])
            for each in container.get("volumeMounts", ())
            if each["name"] in volumes and not each["mountPath"].startswith(_OWN_MOUNTS)
        ),
    ]
    if listed := ":".join(dict.fromkeys(filter(None, names))):
        others = (each for each in variables if each["name"] != SECRETS_VARIABLE)
        container = container | {"env": [*others, {"name": SECRETS_VARIABLE, "value": listed}]}
    again = (each | {"prefix": SECRET_PREFIX} for each in sources if "secretRef" in each)
    if added := [each for each in again if each not in sources]:
        container = container | {"envFrom": [*sources, *added]}
    return container


def _holds_secrets(volume: Manifest) -> bool:
    return "secret" in volume or any(
        "secret" in each for each in volume.get("projected", {}).get("sources", ())
    )


_WHOLE_DEVICES = (GPU, "amd.com/gpu", "habana.ai/gaudi")
"""The resources whose unit is one device."""
_NO_ACCELERATOR = re.compile(r"[^/]*|(rdma|vpc\.amazonaws\.com|([^/]*\.)?kubernetes\.io)/(?!.*gpu).*")
"""Kubernetes' own resources, and the usual network adapters."""


def trainer_devices(role: Role) -> int | None:
    """Return the number of devices of the container that trains, or None if only its node can tell.

    A claim, or a resource of another name, may stand for any number of devices, a share of one, or none.
    """
    resources = role.main_container.get("resources", {})
    amounts = resources.get("requests", {}) | resources.get("limits", {})
    requested = {name: str(amount) for name, amount in amounts.items() if str(amount) != "0"}
    for name in _WHOLE_DEVICES:
        if requested.get(name, "").isdecimal():
            return int(requested[name])
    is_unclear = resources.get("claims") or not all(map(_NO_ACCELERATOR.fullmatch, requested))
    return None if is_unclear else 0
