import os
import re
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from pathlib import Path

from torchrelay.cli.arguments import connect_to_cluster
from torchrelay.client.cluster.access import translated_errors
from torchrelay.model.node import BAD_CONDITIONS

_LEVELS = {"debug": "DEBUG", "info": "INFO", "warn": "WARNING", "error": "ERROR"}


def add_flags(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--advertise",
        metavar="HOST:PORT",
        type=_address,
        help="where pods reach the operator (default: its address towards the API server, port 23450)",
    )
    parser.add_argument(
        "--key-file",
        metavar="FILE",
        type=Path,
        help="its TLS key and certificate, made if missing (default: in TORCHRELAY_HOME)",
    )
    parser.add_argument(
        "--bad-node-condition",
        metavar="TYPE=STATUS",
        type=_condition,
        action="append",
        default=[],
        help=f"supervised jobs leave a node with it, as with {', '.join(BAD_CONDITIONS)} (repeatable)",
    )


def execute(arguments: Namespace) -> None:
    import logging

    from torchrelay.operator import check_access, listen, serve
    from torchrelay.store import Store

    cluster = connect_to_cluster(arguments)
    namespace = arguments.namespace or os.environ.get("KUBEFLOW_NAMESPACE") or None
    logging.basicConfig(
        level=_LEVELS[arguments.loglevel or "info"], format="%(asctime)s %(levelname)s %(message)s"
    )
    with translated_errors():
        check_access(cluster.api, namespace)
        cluster.close()
        config, key_file = cluster.api.config, arguments.key_file or Store().home / "operator.pem"
        listener = listen(config, arguments.advertise, key_file)
        serve(config, namespace, listener, {*BAD_CONDITIONS, *arguments.bad_node_condition})


def _address(text: str) -> tuple[str, int]:
    found = re.fullmatch(r"(?:([-.\w]+)|\[([:0-9a-fA-F]+)]):([0-9]{1,5})", text)
    if not found or not 0 < int(found[3]) < 65536:
        raise ArgumentTypeError(f"{text!r} is not of the form HOST:PORT")
    return found[1] or found[2], int(found[3])


def _condition(text: str) -> str:
    if not re.fullmatch(r"[-./\w]+=(True|False|Unknown)", text):
        raise ArgumentTypeError(f"{text!r} is not a condition and its status, such as GpuFault=True")
    return text
