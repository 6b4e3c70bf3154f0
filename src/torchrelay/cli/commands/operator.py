import os
from argparse import ArgumentParser, Namespace

from torchrelay.cli.arguments import connect_to_cluster
from torchrelay.client.cluster.access import translated_errors

_LEVELS = {"debug": "DEBUG", "info": "INFO", "warn": "WARNING", "error": "ERROR"}


def add_flags(parser: ArgumentParser) -> None:
    """The global flags are all that it needs."""


def execute(arguments: Namespace) -> None:
    import logging

    from torchrelay.operator import check_access, serve

    cluster = connect_to_cluster(arguments)
    namespace = arguments.namespace or os.environ.get("KUBEFLOW_NAMESPACE") or None
    logging.basicConfig(
        level=_LEVELS[arguments.loglevel or "info"], format="%(asctime)s %(levelname)s %(message)s"
    )
    with translated_errors():
        check_access(cluster.api, namespace)
        cluster.close()
        serve(cluster.api.config, namespace)
