"""What a job has beside its replicas: PodGroups, a NetworkPolicy, an autoscaler and TensorBoard."""

from collections.abc import Iterator
from zlib import crc32

import msgspec

from torchrelay.dialects.kubeflow.environment import port_of
from torchrelay.model.job import Role
from torchrelay.model.meta import AuxiliaryResource, Manifest
from torchrelay.model.pod import Pod
from torchrelay.model.status import NORMAL, WARNING
from torchrelay.plan.actions import (
    ApplyChild,
    CreateTensorBoard,
    CreateTensorBoardService,
    DeleteChild,
    PatchChild,
)
from torchrelay.plan.builder import PlanBuilder
from torchrelay.plan.render.common import owned_object
from torchrelay.plan.render.gang import KIND, VOLCANO, Gang, gangs, render_pod_group
from torchrelay.plan.types import Deferrals

_DIGEST_LABEL = "torchrelay/digest"
_AUTOSCALER = "HorizontalPodAutoscaler"
_NETWORK_POLICY = "NetworkPolicy"
_NO_PERMISSION = (
    "The job has no NetworkPolicy, as the operator may not list networkpolicies.networking.k8s.io; "
    "give it the permissions that 'torchrelay install' does"
)
_NO_INGRESS = (
    "TensorBoard gets no Ingress, as the operator lacks --expose-tensorboard=ingress; "
    "reach it with 'torchrelay tensorboard'"
)


def _existing(builder: PlanBuilder, kind: str) -> dict[str, AuxiliaryResource]:
    return {each.name: each for each in builder.observed.auxiliary_resources if each.kind == kind}


def _sync_kind(builder: PlanBuilder, kind: str, wanted: list[Manifest]) -> None:
    """Apply the wanted resources of one kind where they are missing or differ, and delete the others."""
    if builder.config.local:
        return
    found = _existing(builder, kind)
    for manifest in wanted:
        metadata, spec = manifest["metadata"], manifest["spec"]
        digest = format(crc32(msgspec.json.encode(spec, order="sorted")), "08x")
        current = found.pop(metadata["name"], None)
        if current is None or _has_drifted(current, spec, digest):
            labels = metadata["labels"] | {_DIGEST_LABEL: digest}
            builder.actions.append(ApplyChild(manifest | {"metadata": metadata | {"labels": labels}}))
    builder.actions += [DeleteChild(each) for each in found.values() if not each.metadata.deleting]


def _has_drifted(current: AuxiliaryResource, spec: Manifest, digest: str) -> bool:
    """Return whether the resource differs from `spec`.

    The API server adds defaults and normalises quantities, so nested fields are compared by their digest.
    """
    plain = ((key, value) for key, value in spec.items() if value and not isinstance(value, dict | list))
    return current.metadata.labels.get(_DIGEST_LABEL) != digest or any(
        current.spec.get(key) != value for key, value in plain
    )


def sync_pod_groups(builder: PlanBuilder) -> Deferrals:
    """Apply the PodGroups for gang scheduling, and hold the pods until their group exists.

    Under Volcano, its queue must have admitted the group too. If gang scheduling cannot work, an event says
    so.
    """
    job, scheduler = builder.job, builder.config.gang_scheduler
    if builder.config.local or builder.status.finished or job.suspended:
        return Deferrals()
    if not scheduler:
        if job.policy.scheduling_policy:
            message = (
                "The schedulingPolicy has no effect, and pods are placed one by one; "
                "start the operator with --gang-scheduler-name."
            )
            builder.record_event(WARNING, "GangNotInEffect", message)
        return Deferrals()
    _warn_of_other_schedulers(builder, scheduler)
    found, wanted, deferrals = _existing(builder, KIND), [], Deferrals()
    for gang in gangs(job):
        group = found.get(gang.name)
        is_queued = group and scheduler == VOLCANO and group.status.get("phase", "") in ("", "Pending")
        queue = group.spec.get("queue") if group else None
        placed = _placed(builder, gang) if is_queued else []
        wanted.append(render_pod_group(job, builder.config, gang, queue, placed))
        if group is None or group.metadata.deleting or is_queued:
            deferrals |= Deferrals.of_roles(role.name for role in gang.roles)
        if group and is_queued:
            message = (
                f"Pods wait until Volcano admits PodGroup {gang.name} to queue {group.spec.get('queue')}."
            )
            builder.record_event(NORMAL, "WaitingForGang", message, group.metadata.uid)
    _sync_kind(builder, KIND, wanted)
    return deferrals


def delete_pod_groups(builder: PlanBuilder) -> None:
    """Delete the PodGroups of a finished or suspended job, to free its place in the scheduler's queue."""
    if (builder.status.finished or builder.job.suspended) and _existing(builder, KIND):
        _sync_kind(builder, KIND, [])
        if builder.status.finished:
            builder.record_event(
                NORMAL, "JobTerminated", "The job has finished, and its PodGroup is deleted."
            )


def _placed(builder: PlanBuilder, gang: Gang) -> list[Role]:
    """Return the role of each pod that holds a node.

    A group that loses a pod can fall back to Pending. Volcano then counts its `minResources` on top of what
    these pods hold, so a job that needs over half of its queue would never be admitted again.
    """
    names = {role.name for role in gang.roles}
    return [
        replica.role
        for replica, pod in builder.members
        if replica.role.name in names and pod.spec.node_name and not (pod.ended or pod.metadata.deleting)
    ]


def _warn_of_other_schedulers(builder: PlanBuilder, scheduler: str) -> None:
    for role in builder.job.roles.values():
        if (own := role.pod_spec.get("schedulerName")) and own != scheduler:
            message = (
                f"The {role.name}'s pods name scheduler {own}, so {scheduler} cannot place them as a gang; "
                "remove schedulerName from their template."
            )
            builder.record_event(WARNING, "SetPodTemplateSchedulerName", message)


def sync_network_policy(builder: PlanBuilder) -> Deferrals:
    """Apply the job's NetworkPolicy, and hold its pods until that exists.

    torch's store and collectives have no authentication. The policy stays for as long as the job does, since
    pods may outlast the training.
    """
    job, config = builder.job, builder.config
    if builder.status.finished or job.suspended:
        return Deferrals()
    if not config.network_policies:
        # The default for supervised jobs is skipped where it would stop the job. A pod on the host's network
        # connects from its node's address, which no pod selector matches.
        is_wanted = config.supervised_network_policies and job.supervised
        if not is_wanted or builder.hooks.uses_host_network(job):
            return Deferrals()
        if _NETWORK_POLICY in builder.observed.unavailable_kinds:
            builder.record_event(WARNING, "NoNetworkPolicy", _NO_PERMISSION)
            return Deferrals()
    policy = owned_object(
        job, "networking.k8s.io/v1", _NETWORK_POLICY, job.name, _network_policy_spec(builder)
    )
    _sync_kind(builder, _NETWORK_POLICY, [policy])
    return Deferrals() if job.name in _existing(builder, _NETWORK_POLICY) else Deferrals.of_roles(job.roles)


def _declared_ports(role: Role) -> Iterator[tuple[int, str]]:
    """Yield the ports of the role's containers and sidecars, and the one that Prometheus scrapes."""
    for container in (*role.pod_spec.get("initContainers", ()), *role.pod_spec["containers"]):
        for port in container.get("ports", ()):
            yield port["containerPort"], port.get("protocol", "TCP")
    scraped = role.template.get("metadata", {}).get("annotations", {}).get("prometheus.io/port", "")
    if scraped.isdecimal() and 0 < int(scraped[:6]) < 65536:
        yield int(scraped[:6]), "TCP"


def _network_policy_spec(builder: PlanBuilder) -> Manifest:
    job = builder.job
    own = {"matchLabels": builder.dialect.job_labels(job.name)}
    rules: list[Manifest] = [{"from": [{"podSelector": own}]}]
    closed = {*map(port_of, job.roles.values()), job.elastic and job.elastic.rdzv_port}
    # Any other port that a container declares is meant to be reached, as for metrics.
    declared = {
        port for role in job.roles.values() for port in _declared_ports(role) if port[0] not in closed
    }
    # Policies add up, so opening one would undo a namespace's default deny. That takes the administrator.
    if declared and builder.config.network_policies:
        rules.append(
            {"ports": [{"port": number, "protocol": protocol} for number, protocol in sorted(declared)]}
        )
    selector = builder.hooks.renderer.trainer_selector(own)
    return {"podSelector": selector, "policyTypes": ["Ingress"], "ingress": rules}


def sync_autoscaler(builder: PlanBuilder) -> None:
    """Keep a HorizontalPodAutoscaler while the job may run, if its elasticPolicy has metrics."""
    job, wanted = builder.job, []
    if job.elastic and job.elastic.metrics and not (builder.status.finished or job.suspended):
        spec = {
            "scaleTargetRef": {"apiVersion": job.api_version, "kind": builder.dialect.KIND, "name": job.name},
            "minReplicas": job.elastic.min_replicas,
            "maxReplicas": job.elastic.max_replicas,
            "metrics": list(job.elastic.metrics),
        }
        wanted.append(owned_object(job, "autoscaling/v2", _AUTOSCALER, job.name, spec))
    _sync_kind(builder, _AUTOSCALER, wanted)


def sync_tensorboard(builder: PlanBuilder) -> None:
    """Create or delete TensorBoard, its Service and its Ingress.

    They stay until the job goes or their TTL ends. Nothing is created for a finished job, so a TensorBoard
    that is deleted by hand stays deleted.
    """
    job, server = builder.job, builder.tensorboard
    if job.logdir is None or builder.hooks.expire_tensorboard(builder):
        if server:
            builder.delete(server)
        if builder.tensorboard_service:
            builder.delete(builder.tensorboard_service)
        _sync_kind(builder, "Ingress", [])
        return
    _remove_forbidden_exposure(builder)
    # Its pod may need the agent's Secret.
    awaits_agent = job.supervised and not builder.status.supervision_state.credential
    if not (builder.status.finished or job.suspended or awaits_agent):
        if server is None:
            builder.actions.append(CreateTensorBoard())
        elif isinstance(server, Pod) and server.ended:
            builder.delete(server)
        if builder.tensorboard_service is None and not builder.config.local:
            builder.actions.append(CreateTensorBoardService())
        ingress = builder.hooks.renderer.tensorboard_ingress(job)
        if builder.config.tensorboard_ingresses:
            _sync_kind(builder, "Ingress", [ingress] if ingress else [])
        elif ingress and not builder.config.local:
            builder.record_event(WARNING, "IngressNotAllowed", _NO_INGRESS)


def _remove_forbidden_exposure(builder: PlanBuilder) -> None:
    """Remove a NodePort or Ingress that an operator with other flags has created, for finished jobs too."""
    service = builder.tensorboard_service
    if service and service.spec.type == "NodePort" and not builder.config.tensorboard_node_ports:
        builder.actions.append(PatchChild(service, {"spec": {"type": "ClusterIP"}}))
    if not builder.config.tensorboard_ingresses:
        _sync_kind(builder, "Ingress", [])
