"""The `operator` command. It also accepts the flags of the operators that it replaces."""

import logging
import math
import os
import re
import signal
from argparse import SUPPRESS, ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from socket import socket
from typing import TYPE_CHECKING

from torchrelay import plan
from torchrelay.cli.arguments import connect_to_cluster, duration, positive_number
from torchrelay.client.kubernetes.errors import get_optional, translated_errors
from torchrelay.kube import Api
from torchrelay.model.errors import TorchrelayError
from torchrelay.model.node import BAD_CONDITIONS, DEFAULT_DEVICE_FAULT_TTL
from torchrelay.model.validation import is_dns_name

if TYPE_CHECKING:
    from torchrelay.operator.coordinator_endpoint import TlsKey
OFF = ("", 0)
DEFAULT_TEMPLATE_FILE = Path("/etc/config/initContainer.yaml")

_NO_WEBHOOK = "the CRD validates jobs by itself, so there is no webhook"
_OWN_LOG = "the log goes to stderr; see --loglevel and --log-format"
WITHOUT_EFFECT = {
    "--webhook-server-port": _NO_WEBHOOK,
    "--webhook-service-name": _NO_WEBHOOK,
    "--webhook-secret-name": _NO_WEBHOOK,
    "--alsologtostderr": _OWN_LOG,
    "-v": _OWN_LOG,
}
"""Flags that are accepted and ignored, with the reason. Each is stored under its own spelling."""


_log = logging.getLogger("torchrelay.operator")
_LEVELS = {"debug": "DEBUG", "info": "INFO", "warn": "WARNING", "error": "ERROR"}


def add_flags(parser: ArgumentParser) -> None:
    _add_coordinator_flags(parser)
    _add_service_flags(parser)
    _add_job_flags(parser)
    parser.add_argument("--enable-scheme", action="append", default=[], help=SUPPRESS)
    parser.add_argument("--monitoring-port", dest="metrics_bind_address", type=_port_alone, help=SUPPRESS)
    for flag in WITHOUT_EFFECT:
        parser.add_argument(flag, dest=flag, nargs="?", const="", help=SUPPRESS)


def _add_coordinator_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("coordinator (where agents connect)").add_argument
    add(
        "--advertise",
        metavar="HOST:PORT",
        type=_address,
        help="where pods reach the operator (default: its address towards the API server, port 23450)",
    )
    add(
        "--coordinator-bind-address",
        metavar="[HOST]:PORT",
        type=_own_address,
        help="where it listens for agents (default: the advertised port)",
    )
    add(
        "--key-file",
        metavar="FILE",
        type=Path,
        help="its TLS key and certificate, made if missing (default: in TORCHRELAY_HOME)",
    )
    add("--key-secret", metavar="NAME", type=_name, help="keep the TLS key in this Secret instead")


def _add_service_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("leader election, metrics and limits").add_argument
    add("--leader-elect", action="store_true", help="act only while it holds a Lease in its own namespace")
    add("--leader-election-id", metavar="NAME", type=_name, help="the Lease's name (default: torchrelay)")
    for flag, what, port in (("metrics", "/metrics", 8080), ("health-probe", "/healthz and /readyz", 8081)):
        add(
            f"--{flag}-bind-address",
            metavar="[HOST]:PORT",
            type=_own_address_or_off,
            help=f"serve {what} there, or 0 to disable (default: :{port} in a pod, otherwise 0)",
        )
    add("--log-format", choices=["text", "json"], default="text", help="default: text")
    add(
        "--controller-threads",
        metavar="N",
        type=positive_number,
        help="jobs of one namespace planned at a time (default: 8)",
    )
    add("--kube-api-qps", metavar="N", type=_rate, help="requests a second, at most (default: no limit)")
    add("--kube-api-burst", metavar="N", type=positive_number, help="burst size for --kube-api-qps")


def _add_job_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("job settings").add_argument
    add(
        "--gang-scheduler-name",
        metavar="NAME",
        type=_scheduler,
        default="",
        help="volcano, or the name under which scheduler-plugins runs",
    )
    add("--trainjobs", action="store_true", help="run Kubeflow's TrainJobs too")
    add("--network-policies", action="store_true", help="give unsupervised jobs a NetworkPolicy too")
    add(
        "--no-supervised-network-policies",
        action="store_true",
        help="give supervised jobs no NetworkPolicy, unless --network-policies is set",
    )
    add(
        "--expose-tensorboard",
        choices=["node-port", "ingress"],
        action="append",
        default=[],
        help="let jobs expose TensorBoard this way, with no login (repeatable; default: port-forward only)",
    )
    add(
        "--bad-node-condition",
        metavar="TYPE=STATUS",
        type=_condition,
        action="append",
        default=[],
        help=f"treat a node with this condition as unhealthy, like {', '.join(BAD_CONDITIONS)} (repeatable)",
    )
    add(
        "--device-fault-ttl",
        metavar="DURATION",
        type=_ttl,
        default=DEFAULT_DEVICE_FAULT_TTL,
        help="how long all jobs avoid a node after a device fault, or 0 to disable (default: 24h)",
    )
    add(
        "--pytorch-init-container-image",
        metavar="IMAGE",
        help="image of the init container that waits for a plain job's Master (default: alpine:3.10)",
    )
    add(
        "--pytorch-init-container-max-tries",
        metavar="N",
        type=positive_number,
        help="how many DNS lookups that init container tries (default: 100)",
    )
    add(
        "--pytorch-init-container-template-file",
        metavar="FILE",
        type=Path,
        default=DEFAULT_TEMPLATE_FILE,
        help=f"a YAML list of containers to use instead (default: {DEFAULT_TEMPLATE_FILE}, if it exists)",
    )
    add(
        "--hostnetwork-port-range",
        metavar="FIRST-END",
        type=_port_range,
        help="for KubeDL's jobs on the host's network; END is exclusive (default: 20000-30000)",
    )


def _address(text: str) -> tuple[str, int]:
    found = _split_address(text)
    if not (found and found[0]):
        raise ArgumentTypeError(f"{text!r} is not of the form HOST:PORT")
    return found


def _own_address(text: str) -> tuple[str, int]:
    if not (found := _split_address(text)):
        raise ArgumentTypeError(f"{text!r} is not of the form HOST:PORT, or :PORT for every address")
    return found


def _own_address_or_off(text: str) -> tuple[str, int]:
    return OFF if text in ("0", "") else _own_address(text)


def _port_alone(text: str) -> tuple[str, int]:
    if not (found := OFF if text == "0" else _split_address(f":{text}")):
        raise ArgumentTypeError(f"{text!r} is not a port, such as 8443")
    return found


def _split_address(text: str) -> tuple[str, int] | None:
    found = re.fullmatch(r"(?:([-.\w]*)|\[([:0-9a-fA-F]+)]):([0-9]{1,5})", text)
    return (found[2] or found[1], int(found[3])) if found and 0 < int(found[3]) < 65536 else None


def _port_range(text: str) -> range:
    found = re.fullmatch(r"([0-9]{1,5})-([0-9]{1,5})", text)
    if not (found and 0 < int(found[1]) < int(found[2]) <= 65536):
        raise ArgumentTypeError(f"{text!r} is not a range of ports, such as 20000-30000")
    return range(int(found[1]), int(found[2]))


def _rate(text: str) -> float:
    try:
        rate = float(text)
    except ValueError:
        rate = math.nan
    if not 0 < rate < math.inf:
        raise ArgumentTypeError(f"{text!r} is not a number above 0; for no limit, leave the flag out")
    return rate


def _ttl(text: str) -> float:
    if (seconds := duration(text)) > duration("365d"):
        raise ArgumentTypeError(f"{text!r} is too long; use at most 365d")
    return seconds


def _name(text: str) -> str:
    if not is_dns_name(text):
        raise ArgumentTypeError(
            f"{text!r} cannot work as a name; use lower-case letters, digits, '-' and '.'"
        )
    return text


def _scheduler(text: str) -> str:
    return "volcano" if text.lower() == "volcano" else text and _name(text)


def _condition(text: str) -> str:
    if not re.fullmatch(r"[-./\w]+=(True|False|Unknown)", text):
        raise ArgumentTypeError(f"{text!r} is not a condition and its status, such as GpuFault=True")
    return text


def execute(arguments: Namespace) -> None:
    # Until it serves there is nothing to hand over, and as PID 1 it would otherwise ignore the signal.
    signal.signal(signal.SIGTERM, lambda *_: os._exit(0))

    # The operator is imported late throughout: `--help` and shell completion load this module too.
    from torchrelay.operator.coordinator_endpoint import listen
    from torchrelay.operator.election import LeaseName, check_lease
    from torchrelay.operator.log_format import configure_logs
    from torchrelay.operator.server import OperatorOptions, check_access, serve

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
        endpoint = listen(config, arguments.advertise, key, arguments.coordinator_bind_address)
        probes_at, metrics_at = arguments.health_probe_bind_address, arguments.metrics_bind_address
        probes = metrics = _http_socket("--health-probe-bind-address", probes_at, 8081)
        if not metrics_at or metrics_at != probes_at:
            metrics = _http_socket("--metrics-bind-address", metrics_at, 8080)
        for warning in warnings(arguments):
            _log.warning("%s", warning)
        options = OperatorOptions(
            planner_config=planner,
            bad_conditions={*BAD_CONDITIONS, *arguments.bad_node_condition},
            workers=arguments.controller_threads,
            train_jobs=arguments.trainjobs,
            qps=arguments.kube_api_qps,
            burst=arguments.kube_api_burst,
            lease=lease,
            probes=probes,
            metrics=metrics,
        )
        serve(config, namespace, endpoint, options)


def planner_config(arguments: Namespace) -> plan.PlannerConfig:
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
        waiter=plan.InitContainerConfig(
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
    from torchrelay.local.store.jobs import JobStore
    from torchrelay.operator.coordinator_endpoint import key_in_file, key_in_secret, new_key

    file = arguments.key_file
    if not arguments.key_secret:
        return key_in_file(file or JobStore().home / "operator.pem")
    return key_in_secret(
        api, own_namespace, arguments.key_secret, lambda: key_in_file(file) if file else new_key()
    )


def _http_socket(flag: str, given: tuple[str, int] | None, port_in_a_pod: int) -> socket | None:
    """Bind the given address or, in a pod, the default port. Only failing to bind a given one is fatal."""
    from torchrelay.operator.coordinator_endpoint import bind_address

    address = given or (("", port_in_a_pod) if os.environ.get("KUBERNETES_SERVICE_HOST") else OFF)
    try:
        return None if address == OFF else bind_address(flag, address)
    except TorchrelayError as error:
        if given:
            raise
        _log.warning("%s", error)
        return None
