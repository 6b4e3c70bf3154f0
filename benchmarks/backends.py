"""The two backends, set up as for the tests, and the jobs that the benchmarks run on them."""

import os
import tempfile
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

from tests.lab import Cluster
from tests.support import CHECKOUT, manifests, until
from tests.support.backends import ClusterFixture, LocalFixture, OperatorProcess, run_cli
from tests.support.supervised import python_role

_LABELS = {"benchmark": "trainer"}
_ONE_A_NODE = {
    "topologySpreadConstraints": [
        {
            "maxSkew": 1,
            "topologyKey": "kubernetes.io/hostname",
            "whenUnsatisfiable": "DoNotSchedule",
            "labelSelector": {"matchLabels": _LABELS},
        }
    ]
}


@contextmanager
def cluster_backend():
    with (
        Cluster.start(nodes=3, mounts=[CHECKOUT]) as lab,
        lab.network(),
        tempfile.TemporaryDirectory() as folder,
        mock.patch.dict(os.environ, TORCHRELAY_HOME=folder, NO_PROXY="*", CUDA_VISIBLE_DEVICES=""),
    ):
        run_cli("install", "--crds-only", "--config", lab.kubeconfig)
        backend = ClusterFixture(lab, Path(folder), exclusive=True)
        os.environ["KUBECONFIG"] = str(backend.write_kubeconfig(Path(folder, "kubeconfig")))
        with OperatorProcess(Path(folder, "operator.log"), "--loglevel=error"):
            yield backend


@contextmanager
def local_backend():
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.dict(os.environ, TORCHRELAY_HOME=folder, TORCHRELAY_LOCAL="1", CUDA_VISIBLE_DEVICES=""),
    ):
        yield LocalFixture(Path(folder))


def trainer(backend, *words, program="python", replicas=None, **container):
    role = python_role(
        backend, *map(str, words), python=program, replicas=replicas, pod=_ONE_A_NODE, **container
    )
    role["template"]["metadata"] = {"labels": _LABELS}
    return role


@contextmanager
def running(backend, **fields):
    backend.apply(manifests.job(**fields))
    try:
        yield
    except AssertionError:
        print(
            backend.cli("get", "train", "--events").stdout, backend.cli("logs", "train", "--tail=30").stdout
        )
        raise
    finally:
        clear(backend)


def clear(backend):
    if isinstance(backend, ClusterFixture):
        backend.clean_up()
        until(lambda: not backend.objects("pods,services"), "the pods to go")
    else:
        backend.client.stop("train", "it has been measured", at_once=True)
        backend.cli("delete", "train")
