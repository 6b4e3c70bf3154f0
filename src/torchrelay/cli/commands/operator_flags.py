"""The operator's flags: its own, and those of the operators that it replaces."""

import math
import re
from argparse import SUPPRESS, ArgumentParser, ArgumentTypeError
from pathlib import Path

from torchrelay.cli.arguments import duration, positive_number
from torchrelay.model.node import BAD_CONDITIONS, DEFAULT_DEVICE_FAULT_TTL
from torchrelay.model.validation import is_dns_name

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
    add("--network-policies", action="store_true", help="give plain jobs a NetworkPolicy too")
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
