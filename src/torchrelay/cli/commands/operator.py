"""`torchrelay operator`: run the Kubernetes operator."""

import os
from argparse import Namespace
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

from torchrelay.cli.arguments import connect_to_cluster
from torchrelay.cli.commands.operator_flags import DEFAULT_TEMPLATE_FILE, OFF, WITHOUT_EFFECT, add_flags
from torchrelay.client.kubernetes.errors import get_optional, translated_errors
from torchrelay.kube import Api
from torchrelay.model.errors import TorchrelayError
from torchrelay.model.node import BAD_CONDITIONS

if TYPE_CHECKING:
    from socket import socket

    from torchrelay.operator.coordinator_endpoint import TlsKey
    from torchrelay.plan import PlannerConfig

__all__ = ["add_flags", "execute"]

_LEVELS = {"debug": "DEBUG", "info": "INFO", "warn": "WARNING", "error": "ERROR"}


def execute(arguments: Namespace) -> None:
    import signal

    # Until it serves there is nothing to hand over, and as PID 1 it would otherwise ignore the signal.
    signal.signal(signal.SIGTERM, lambda *_: os._exit(0))

    from torchrelay.operator import check_access, listen, serve
    from torchrelay.operator.election import LeaseName, check_lease
    from torchrelay.operator.log_format import configure_logs
    from torchrelay.operator.server import OperatorOptions

    configure_logs(_LEVELS[arguments.loglevel or "info"], arguments.log_format)
    planner = planner_config(arguments)
    cluster = connect_to_cluster(arguments)
    api, config = cluster.api, cluster.api.config
    namespace = arguments.namespace or os.environ.get("KUBEFLOW_NAMESPACE") or None
    own_namespace = os.environ.get("POD_NAMESPACE") or config.namespace
    lease = (
        LeaseName(own_namespace, arguments.leader_election_id or "torchrelay")
        if arguments.leader_elect
        else None
    )
    with translated_errors():
        check_access(api, namespace)
        if lease:
            check_lease(api, lease)
        key = _key(arguments, api, own_namespace)
        planner = replace(
            planner, assigns_user_ids=get_optional(api, "/apis/security.openshift.io") is not None
        )
        cluster.close()
        listener = listen(config, arguments.advertise, key, arguments.coordinator_bind_address)
        probes, metrics = _http_sockets(arguments)
        for warning in warnings(arguments):
            _warn(warning)
        options = OperatorOptions(
            planner_config=planner,
            workers=arguments.controller_threads,
            qps=arguments.kube_api_qps,
            burst=arguments.kube_api_burst,
            lease=lease,
            probes=probes,
            metrics=metrics,
        )
        serve(config, namespace, listener, {*BAD_CONDITIONS, *arguments.bad_node_condition}, options)


def planner_config(arguments: Namespace) -> "PlannerConfig":
    from torchrelay import plan
    from torchrelay.operator.init_container_template import read_init_container_template

    file, default = arguments.pytorch_init_container_template_file, plan.CLUSTER
    has_template = file != DEFAULT_TEMPLATE_FILE or os.path.exists(file)  # noqa: PTH110 (pathlib's can raise)
    return plan.PlannerConfig(
        gang_scheduler=arguments.gang_scheduler_name,
        network_policies=arguments.network_policies,
        supervised_network_policies=not arguments.no_supervised_network_policies,
        tensorboard_node_ports="node-port" in arguments.expose_tensorboard,
        tensorboard_ingresses="ingress" in arguments.expose_tensorboard,
        host_ports=arguments.hostnetwork_port_range or default.host_ports,
        device_fault_ttl=arguments.device_fault_ttl,
        waiter=plan.Waiter(
            arguments.pytorch_init_container_image or default.waiter.image,
            arguments.pytorch_init_container_max_tries or default.waiter.max_tries,
            read_init_container_template(file) if has_template else None,
        ),
    )


def warnings(arguments: Namespace) -> Iterator[str]:
    """Yield a warning for each flag that has no effect or a surprising one."""
    reasons = {flag: why for flag, why in WITHOUT_EFFECT.items() if getattr(arguments, flag) is not None}
    for scheme in arguments.enable_scheme:
        if scheme.lower() != "pytorchjob":
            reasons[f"--enable-scheme={scheme}"] = "this operator runs PyTorchJobs, always, and no other kind"
    if arguments.leader_election_id and not arguments.leader_elect:
        reasons["--leader-election-id"] = "--leader-elect is not given"
    if arguments.kube_api_burst and not arguments.kube_api_qps:
        reasons["--kube-api-burst"] = "without --kube-api-qps there is no limit"
    yield from (f"{flag} has no effect: {why}" for flag, why in reasons.items())
    if arguments.leader_elect and not (arguments.advertise and (arguments.key_secret or arguments.key_file)):
        yield (
            "a change of leader will replace the pods of supervised jobs; "
            "give every replica the same --advertise and --key-secret"
        )


def _key(arguments: Namespace, api: Api, own_namespace: str) -> "TlsKey":
    """Load the coordinator's key.

    With both flags, a new Secret starts from the file, so running pods survive.
    """
    from torchrelay.local.store import JobStore
    from torchrelay.operator.coordinator_endpoint import key_in_file, key_in_secret, new_key

    file = arguments.key_file
    if not arguments.key_secret:
        return key_in_file(file or JobStore().home / "operator.pem")
    return key_in_secret(
        api, own_namespace, arguments.key_secret, lambda: key_in_file(file) if file else new_key()
    )


def _http_sockets(arguments: Namespace) -> "tuple[socket | None, socket | None]":
    """Return the sockets for the probes and for the metrics."""
    probes_at, metrics_at = arguments.health_probe_bind_address, arguments.metrics_bind_address
    probes = _http_socket("--health-probe-bind-address", probes_at, 8081)
    if metrics_at and metrics_at == probes_at:
        return probes, probes
    return probes, _http_socket("--metrics-bind-address", metrics_at, 8080)


def _http_socket(flag: str, given: tuple[str, int] | None, port_in_a_pod: int) -> "socket | None":
    """Bind the given address or, in a pod, the default port. Only failing to bind a given one is fatal."""
    from torchrelay.operator.coordinator_endpoint import bind_address

    address = given or (("", port_in_a_pod) if os.environ.get("KUBERNETES_SERVICE_HOST") else OFF)
    try:
        return None if address == OFF else bind_address(flag, address)
    except TorchrelayError as error:
        if given:
            raise
        _warn(str(error))
        return None


def _warn(text: str) -> None:
    import logging

    logging.getLogger("torchrelay.operator").warning("%s", text)
