from argparse import ArgumentParser, Namespace

from torchrelay.cli.arguments import connect_to_cluster
from torchrelay.cli.output import print_documents
from torchrelay.client.cluster.access import translated_errors
from torchrelay.model.errors import TorchrelayError


def add_flags(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--crds-only", action="store_true", help="install the CRDs and nothing else (required)"
    )
    parser.add_argument("--print", action="store_true", help="print the objects and change nothing")


def execute(arguments: Namespace) -> None:
    from torchrelay.install import install_crds, render_crds

    if not arguments.crds_only:
        raise TorchrelayError(
            "only the CRDs can be installed; add --crds-only, then start 'torchrelay operator'"
        )
    if arguments.print:
        print_documents(render_crds())
        return
    cluster = connect_to_cluster(arguments)
    with translated_errors():
        for name in install_crds(cluster.api):
            print(f"customresourcedefinition.apiextensions.k8s.io/{name} applied")
