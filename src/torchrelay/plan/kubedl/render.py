"""What KubeDL's controller adds to pods and Services, and its TensorBoard: a Pod like the Master's."""

import re
from dataclasses import replace
from zlib import crc32

from torchrelay.dialects import kubedl
from torchrelay.dialects.expansion import literal
from torchrelay.dialects.kubedl.dialect import KUBEDL, SYNC_CONTAINER
from torchrelay.dialects.kubeflow import PORT_NAME
from torchrelay.dialects.kubeflow.environment import Endpoint, service_address
from torchrelay.model.job import GPU, TENSORBOARD_IMAGE_ANNOTATION, WORKER, Job, Replica, Role
from torchrelay.model.meta import Manifest
from torchrelay.plan.hooks import Renderer
from torchrelay.plan.render.common import (
    LOOPBACK,
    TENSORBOARD_PORT,
    add_init_containers,
    as_helper,
    copy_fields,
    main_ports,
    owned_object,
    tensorboard_container,
    waiter_container,
    with_istio_setting,
    with_tmp_volume,
)
from torchrelay.plan.types import PlannerConfig
from torchrelay.protocol.launch import AgentSettings

_PER_ATTEMPT = re.compile(r"\$\$|(\$\((?:WORLD_SIZE|RANK|MASTER_ADDR|MASTER_PORT)\))")
_TENSORBOARD_POD_FIELDS = (
    "volumes",
    "imagePullSecrets",
    "serviceAccountName",
    "securityContext",
    "tolerations",
    "nodeSelector",
)
_TENSORBOARD_CONTAINER_FIELDS = ("env", "envFrom", "volumeMounts", "workingDir", "imagePullPolicy")


class KubeDLRenderer(Renderer):
    sync_container = SYNC_CONTAINER
    can_mirror_logs = False

    def complete_pod(self, job: Job, replica: Replica, config: PlannerConfig, pod: Manifest) -> None:
        assert job.kubedl
        role, metadata, spec = replica.role, pod["metadata"], pod["spec"]
        spec["containers"] = [_container(job, replica, config, each) for each in spec["containers"]]
        if role.spot and replica.number >= role.replicas - role.spot.spot_replica_number:
            metadata["labels"] = metadata["labels"] | role.spot.labels | KUBEDL.pod_labels(job.name, replica)
            if role.spot.priority_class_name:
                spec["priorityClassName"] = role.spot.priority_class_name
        if job.kubedl.elastic:
            if role.name in job.roles and not job.supervised:
                spec["restartPolicy"] = "OnFailure"
            metadata["labels"][kubedl.GENERATION_LABEL] = str(job.metadata.generation)
            metadata["annotations"] = metadata.get("annotations", {}) | {
                kubedl.ANNOTATION_WORLD_SIZE: str(job.size)
            }
        if config.local:
            return
        if job.kubedl.host_network:
            spec |= {"hostNetwork": True, "dnsPolicy": "ClusterFirstWithHostNet"}
        # It takes an AIMaster or agents to answer a checkpoint request.
        has_handshake = job.kubedl.elastic and (job.ai_master or job.supervised)
        if role.name in job.roles and (job.kubedl.monitored or has_handshake):
            metadata["finalizers"] = list(dict.fromkeys([*metadata.get("finalizers", ()), kubedl.FINALIZER]))
        if job.kubedl.elastic and role.name == WORKER:
            ours = [_warmup(role)]
            has_master_left = 0 in job.status.succeeded_indexes(job.chief.role.name)
            if job.starts_in_order and replica.rank and not has_master_left:
                ours.append(as_helper(_master_waiter(job, config), role, config))
            add_init_containers(spec, ours)

    def complete_service(self, job: Job, service: Manifest) -> Manifest:
        assert job.kubedl
        if job.kubedl.elastic:
            service = with_generation(job, service, str(job.metadata.generation))
        if job.kubedl.host_network:
            # A named target port follows the Master from pod to pod. It needs a cluster IP.
            ports = [
                port | {"targetPort": PORT_NAME} if port["name"] == PORT_NAME else port
                for port in service["spec"]["ports"]
            ]
            service = service | {"spec": {"selector": service["spec"]["selector"], "ports": ports}}
        return service

    def complete_agent_settings(self, job: Job, settings: AgentSettings) -> AgentSettings:
        if job.ai_master:
            settings = replace(settings, nproc_per_node="1", lingers=True)
        return replace(settings, expands=True)

    def trainer_selector(self, job_selector: Manifest) -> Manifest:
        rule = {"key": kubedl.ROLE_LABEL, "operator": "NotIn", "values": ["aimaster", "tensorboard"]}
        return job_selector | {"matchExpressions": [rule]}

    def tensorboard(self, job: Job, config: PlannerConfig) -> Manifest:
        """Return TensorBoard's Pod. It has the Master's volumes and environment, but none of its devices."""
        role, board = job.chief.role, job.kubedl and job.kubedl.tensorboard
        main, path = role.main_container, KUBEDL.tensorboard_path(job)
        image = (board and board.image) or job.annotations.get(TENSORBOARD_IMAGE_ANNOTATION) or main["image"]
        is_exposed = bool(path) and config.tensorboard_ingresses
        container = copy_fields(main, _TENSORBOARD_CONTAINER_FIELDS)
        container |= tensorboard_container(role, image, job.logdir or "", is_exposed=is_exposed)
        container["ports"] = [{"name": "tensorboard", "containerPort": TENSORBOARD_PORT}]
        container["command"] += ["--port", str(TENSORBOARD_PORT)]
        if path:
            container["command"] += ["--path_prefix", literal(path)]
        spec = copy_fields(role.pod_spec, _TENSORBOARD_POD_FIELDS)
        spec["containers"] = [as_helper(container, role, config)]
        pod = owned_object(
            job, "v1", "Pod", job.tensorboard_name, with_tmp_volume(spec), _tensorboard_labels(job)
        )
        return pod | {"metadata": with_istio_setting(pod["metadata"], role)}

    def tensorboard_service(self, job: Job, config: PlannerConfig) -> Manifest:
        labels, ports = _tensorboard_labels(job), [{"name": "tensorboard", "port": TENSORBOARD_PORT}]
        spec = {"clusterIP": "None", "selector": labels, "ports": ports}
        return owned_object(job, "v1", "Service", job.tensorboard_name, spec, labels)

    def tensorboard_ingress(self, job: Job) -> Manifest | None:
        board = job.kubedl.tensorboard if job.kubedl else None
        wanted = board.ingress_spec if board else None
        if wanted is None:
            return None
        backend = {"service": {"name": job.tensorboard_name, "port": {"number": TENSORBOARD_PORT}}}
        route = {"path": KUBEDL.tensorboard_path(job), "pathType": "Prefix", "backend": backend}
        rule = ({"host": wanted.host} if wanted.host else {}) | {"http": {"paths": [route]}}
        ingress = owned_object(
            job, "networking.k8s.io/v1", "Ingress", job.tensorboard_name, {"rules": [rule]}
        )
        ingress["metadata"]["annotations"] = wanted.annotations
        return ingress


def with_generation(job: Job, service: Manifest, generation: str) -> Manifest:
    """Return an elastic job's Service, labelled for the Master of that generation."""
    labels = service["metadata"]["labels"] | {kubedl.GENERATION_LABEL: generation}
    # The selector keeps new Workers from an old Master. Agents do that without a gap in the DNS.
    spec = service["spec"] if job.supervised else service["spec"] | {"selector": labels}
    return service | {"metadata": service["metadata"] | {"labels": labels}, "spec": spec}


def master_address(job: Job, replica: Replica, config: PlannerConfig) -> Endpoint:
    """Return the address at which `replica` finds rank 0's store."""
    if config.loopback_ports:
        return Endpoint(LOOPBACK, config.loopback_ports[0])
    address = service_address(job, job.chief.role)
    if replica.rank:
        return address
    return Endpoint("localhost", _host_port(job, replica, config) or address.port)


def _host_port(job: Job, replica: Replica, config: PlannerConfig) -> int | None:
    """Return the pod's own port on the host's network, if it uses that.

    Ports change after a pod failure, which a port in use may have caused.
    """
    if config.local or not (job.kubedl and job.kubedl.host_network):
        return None
    first = crc32(f"{job.metadata.uid}/{job.status.retries.pod_failures}".encode())
    return config.host_ports[(first + replica.rank) % len(config.host_ports)]


def _container(job: Job, replica: Replica, config: PlannerConfig, container: Manifest) -> Manifest:
    is_main = container is replica.role.main_container
    container = {"terminationMessagePolicy": "FallbackToLogsOnError"} | container
    container["env"] = [*container.get("env", ()), *_environment(job, replica, config)]
    if not is_main:
        return container
    if host_port := _host_port(job, replica, config):
        others = [port for port in container.get("ports", ()) if port.get("name") != PORT_NAME]
        container["ports"] = [*others, {"name": PORT_NAME, "containerPort": host_port, "hostPort": host_port}]
    elif replica.rank == 0:
        container["ports"] = main_ports(replica.role)
    if job.supervised and replica.role.name in job.roles:
        # These change while the container lives, so they are escaped here, and the agent fills them in.
        for key in {"command", "args"} & container.keys():
            container[key] = [
                _PER_ATTEMPT.sub(lambda m: f"${m[1]}" if m[1] else m[0], word) for word in container[key]
            ]
    return container


def _environment(job: Job, replica: Replica, config: PlannerConfig) -> list[Manifest]:
    is_ranked = replica.role.name in job.roles
    size: Manifest = {"name": "WORLD_SIZE", "value": str(job.size)}
    if job.kubedl and job.kubedl.elastic and is_ranked:
        source = {"fieldPath": f"metadata.annotations['{kubedl.ANNOTATION_WORLD_SIZE}']"}
        size = {"name": "WORLD_SIZE", "valueFrom": {"fieldRef": source}}
    variables = {}
    if job.starts_in_order:
        master = master_address(job, replica, config)
        variables = {"MASTER_PORT": str(master.port), "MASTER_ADDR": master.host}
        variables |= {"RANK": str(replica.rank)} if is_ranked else {}
        variables["PYTHONUNBUFFERED"] = "0"
    return [*({"name": name, "value": value} for name, value in variables.items()), size]


def _warmup(role: Role) -> Manifest:
    """Return an init container that pulls the trainer's image while the pod still waits for its Master."""
    main = role.main_container
    container = copy_fields(main, ("image", "imagePullPolicy", "resources", "securityContext"))
    container |= {"name": kubedl.WARMUP_NAME, "command": ["echo", "the image is on this node"]}
    if any(GPU in amounts for amounts in main.get("resources", {}).values()):
        container["env"] = [
            {"name": "NVIDIA_VISIBLE_DEVICES", "value": ""},
            {"name": "NVIDIA_DRIVER_CAPABILITIES", "value": "all"},
        ]
    return container


def _master_waiter(job: Job, config: PlannerConfig) -> Manifest:
    """Return the init container that waits for the Master.

    A headless Service resolves once the Master runs. One with a cluster IP always does, so there the port is
    probed, except under agents, whose store opens only once all Workers are there.
    """
    master = service_address(job, job.chief.role)
    tries_port = job.kubedl and job.kubedl.host_network and not job.supervised
    test = f'nc -z -w 1 "$MASTER_ADDR" {master.port}' if tries_port else 'nslookup "$MASTER_ADDR"'
    script = f"until {test} >/dev/null 2>&1; do sleep 0.5; done"
    container = waiter_container(kubedl.WAITER_NAME, config.waiter.image, script)
    return container | {"env": [{"name": "MASTER_ADDR", "value": master.host}]}


def _tensorboard_labels(job: Job) -> dict[str, str]:
    return KUBEDL.role_labels(job.name, "tensorboard") | {kubedl.INDEX_LABEL: "0"}
