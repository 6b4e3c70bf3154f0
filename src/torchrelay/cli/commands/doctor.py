from argparse import ArgumentParser, Namespace

from torchrelay.cli.arguments import connect_to_cluster, duration
from torchrelay.client.kubernetes.errors import translated_errors
from torchrelay.model.text import printable


def add_flags(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--timeout",
        type=duration,
        default=120,
        help="how long to wait for a leader and for the test pod (default: 2m)",
    )


def execute(arguments: Namespace) -> int:
    from torchrelay.install.doctor import FAIL, run_checks

    cluster, failed = connect_to_cluster(arguments), False
    with translated_errors():
        results = run_checks(
            cluster.api, arguments.namespace or None, cluster.default_namespace, arguments.timeout
        )
        for name, result in results:
            print(f"{result.status:<8}{name:<12} {printable(result.text)}", flush=True)
            failed |= result.status == FAIL
    return int(failed)
