"""Turn a pod's manifest into the commands and environments that its shims start."""

import os
import re
import socket
import sys
from dataclasses import replace

from torchrelay.dialects import config_maps
from torchrelay.dialects.expansion import expand
from torchrelay.dialects.output import keeps_record
from torchrelay.jobspec.arena import SYNC_CONTAINER
from torchrelay.local.shim import ProcessSpec
from torchrelay.local.store.jobs import JobDirectory, Submission, Submitter
from torchrelay.model.job import Job, Replica
from torchrelay.model.meta import Manifest
from torchrelay.plan import PlannerConfig
from torchrelay.plan.local import PodLayout, containers_to_run, cores_per_pod, gpus_of
from torchrelay.plan.render.common import LOOPBACK
from torchrelay.plan.render.supervised import agent_settings
from torchrelay.protocol import bundle, launch
from torchrelay.protocol.variables import (
    ATTEMPT_VARIABLE,
    ELASTIC_VARIABLE,
    OUTPUT_VARIABLE,
    SOURCES_VARIABLE,
)


def process_specs(
    job: Job, replica: Replica, pod: Manifest, submission: Submission, layout: PodLayout
) -> dict[str, ProcessSpec]:
    """Return each container's process by the container's name, in the order to run them."""
    caller = submission.caller
    inherited = _machine_defaults(job) | dict(os.environ)
    for name in (ATTEMPT_VARIABLE, ELASTIC_VARIABLE, SOURCES_VARIABLE):  # The caller may itself run in a job.
        inherited.pop(name, None)
    if (gpus := gpus_of(job, replica, caller.gpus)) is not None:
        inherited["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)
    specs = {}
    for container in containers_to_run(pod["spec"], replica.role.main_name):
        name = container["name"]
        own = _own_variables(container, pod, submission)
        words = container["command"] + container.get("args", [])
        command = [layout.relocate(expand(word, own), name) for word in words]
        own = {key: layout.relocate(value, name) for key, value in own.items()}
        if command[0] in ("python", "python3"):
            command[0] = caller.python
        # A relative sync source is the caller's.
        cwd = caller.folder if name == SYNC_CONTAINER else layout.workdir
        specs[name] = ProcessSpec(command, inherited | own, cwd)
    return specs


def with_runtime(
    spec: ProcessSpec,
    job: Job,
    replica: Replica,
    pod: Manifest,
    caller: Submitter,
    config: PlannerConfig,
    job_dir: JobDirectory,
) -> ProcessSpec:
    """Add torchrelay's runtime to the training container: its Python hooks and, if supervised, the agent.

    The hooks keep processes on loopback, and import the job's snapshot of its sources. Both run from a
    bundle, as in a pod, so the job needs no torchrelay.
    """
    env = spec.env | ({SOURCES_VARIABLE: str(job_dir.sources)} if job_dir.sources.is_dir() else {})
    if not job.supervised:  # No agent puts the bundle's hooks on the path.
        file = job_dir.path / launch.BUNDLE_FILE
        if not file.exists():
            file.write_bytes(bundle.build())
        env["PYTHONPATH"] = os.pathsep.join(filter(None, [str(file / "site"), env.get("PYTHONPATH")]))
        return spec._replace(env=env)
    settings = agent_settings(
        job,
        config,
        scratch=str(job_dir.scratch(pod["metadata"]["name"])),
        gpus=len(gpus_of(job, replica, caller.gpus) or ()),
        cores=cores_per_pod(job, os.cpu_count() or 1),
    )
    if keeps_record(job):
        record = str(job_dir.record(job.metadata.uid))
        settings = replace(settings, record=record, pod_name=pod["metadata"]["name"])
    agent = [sys.executable, str(job_dir.agent / launch.BUNDLE_FILE), "supervise", settings.as_argument()]
    ours = {launch.POD_UID_VARIABLE: pod["metadata"]["uid"], launch.SAVE_GRACE_VARIABLE: str(job.save_grace)}
    return ProcessSpec([*agent, *spec.command], env | ours, spec.cwd)


def _machine_defaults(job: Job) -> dict[str, str]:
    interface = "lo" if sys.platform == "linux" else "lo0"
    defaults = {"GLOO_SOCKET_IFNAME": interface, "NCCL_SOCKET_IFNAME": interface, "PET_LOCAL_ADDR": LOOPBACK}
    if job.size > 1 or job.elastic:
        defaults["OMP_NUM_THREADS"] = "1"  # torchrun's default, whenever ranks share a machine's cores.
    return defaults


def _own_variables(container: Manifest, pod: Manifest, submission: Submission) -> dict[str, str]:
    files, fixed = submission.files, {OUTPUT_VARIABLE: submission.output} if submission.output else {}
    variables = config_maps.variables_from(container, files) | fixed
    for entry in (each for each in container.get("env", ()) if each["name"] not in fixed):
        source = entry.get("valueFrom", {})
        if not source:
            variables[entry["name"]] = expand(entry.get("value", ""), variables)
        elif "fieldRef" in source:
            variables[entry["name"]] = _pod_field(pod, source["fieldRef"]["fieldPath"])
        elif (value := config_maps.value_from(entry, files)) is not None:
            variables[entry["name"]] = value
    return variables


def _pod_field(pod: Manifest, path: str) -> str:
    if entry := re.fullmatch(r"metadata\.(labels|annotations)\['(.*)']", path):
        return str(pod["metadata"].get(entry[1], {}).get(entry[2], ""))
    if path.startswith("status."):
        return LOOPBACK
    if path == "spec.nodeName":
        return socket.gethostname()
    section, _, key = path.partition(".")
    return str(pod.get(section, {}).get(key, ""))
