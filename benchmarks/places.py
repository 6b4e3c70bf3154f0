"""The two places, set up as for the tests, and the jobs that the benchmarks run in them."""

import os
import tempfile
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

from tests.lab import Cluster
from tests.supervised.training import python_role
from tests.support import CHECKOUT, manifests, until
from tests.support.places import ClusterPlace, LocalPlace, OperatorProcess, run_cli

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
def cluster_place():
    with (
        Cluster.start(nodes=3, mounts=[CHECKOUT]) as lab,
        lab.network(),
        tempfile.TemporaryDirectory() as folder,
        mock.patch.dict(os.environ, TORCHRELAY_HOME=folder, NO_PROXY="*", CUDA_VISIBLE_DEVICES=""),
    ):
        run_cli("install", "--crds-only", "--config", lab.kubeconfig)
        place = ClusterPlace(lab, Path(folder), exclusive=True)
        os.environ["KUBECONFIG"] = str(place.write_kubeconfig(Path(folder, "kubeconfig")))
        with OperatorProcess(Path(folder, "operator.log"), "--loglevel=error"):
            yield place


@contextmanager
def local_place():
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.dict(os.environ, TORCHRELAY_HOME=folder, TORCHRELAY_LOCAL="1", CUDA_VISIBLE_DEVICES=""),
    ):
        yield LocalPlace(Path(folder))


def trainer(place, *words, program="python", replicas=None, **container):
    role = python_role(
        place, *map(str, words), python=program, replicas=replicas, pod=_ONE_A_NODE, **container
    )
    role["template"]["metadata"] = {"labels": _LABELS}
    return role


@contextmanager
def running(place, **fields):
    place.apply(manifests.job(**fields))
    try:
        yield
    except AssertionError:
        print(place.cli("get", "train", "--events").stdout, place.cli("logs", "train", "--tail=30").stdout)
        raise
    finally:
        clear(place)


def clear(place):
    if isinstance(place, ClusterPlace):
        place.clean_up()
        until(lambda: not place.objects("pods,services"), "the pods to go")
    else:
        place.client.stop("train", "it has been measured", at_once=True)
        place.cli("delete", "train")
