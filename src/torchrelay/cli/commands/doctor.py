from argparse import ArgumentParser, Namespace

from torchrelay.cli.arguments import connect_to_cluster, duration
from torchrelay.client.kubernetes.access import translated_errors
from torchrelay.model.text import printable


def add_flags(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--timeout",
        type=duration,
        default=120,
        help="to wait for a leader and for the test pod (default: 2m)",
    )


def execute(arguments: Namespace) -> int:
    from torchrelay.install.doctor import FAIL, examine

    cluster, failed = connect_to_cluster(arguments), False
    with translated_errors():
        findings = examine(
            cluster.api, arguments.namespace or None, cluster.default_namespace, arguments.timeout
        )
        for name, finding in findings:
            print(f"{finding.verdict:<8}{name:<12} {printable(finding.text)}", flush=True)
            failed |= finding.verdict == FAIL
    return int(failed)
