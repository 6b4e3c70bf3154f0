from argparse import ArgumentParser, Namespace

from torchrelay.cli.arguments import connect_to_cluster
from torchrelay.client.kubernetes.errors import translated_errors
from torchrelay.model.errors import TorchrelayError


def add_flags(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--finalizers-only",
        action="store_true",
        help="only remove the operator's finalizer from pods, if it was stopped in another way",
    )
    parser.add_argument(
        "--watch-namespace", metavar="NAME", help="limit --finalizers-only to this namespace (default: all)"
    )


def execute(arguments: Namespace) -> None:
    from torchrelay.install.installation import at_most_one, installations, installed_in
    from torchrelay.install.lifecycle import release_pods, uninstall

    if arguments.watch_namespace and not arguments.finalizers_only:
        raise TorchrelayError(
            "--watch-namespace is for --finalizers-only; name the operator's with --namespace"
        )
    cluster, namespace = connect_to_cluster(arguments), arguments.namespace
    with translated_errors():
        if arguments.finalizers_only:
            for line in release_pods(cluster.api, arguments.watch_namespace or namespace or None):
                print(line, flush=True)
            return
        if namespace:
            found = installed_in(cluster.api, namespace)
        else:
            found = at_most_one(installations(cluster.api, cluster.default_namespace))
        if found is None:
            raise TorchrelayError(
                f"no operator is installed{f' in {namespace}' if namespace else ''}; "
                "to release the pods of one that ran in another way, add --finalizers-only"
            )
        found.check_not_helm_managed("uninstall")
        for line in uninstall(cluster.api, found):
            print(line, flush=True)
    print("The jobs, their pods, the CRDs and the operator's key are kept.")
