"""Hardened namespaces, and what is open by default."""

import json

from tests.support import until
from tests.support.kubedl import kubedl_job
from tests.support.manifests import job, role
from tests.support.places import OperatorProcess


def test_tensorboard_is_exposed_only_while_the_administrator_allows_it(idle_cluster, tmp_path):
    cluster, image = idle_cluster, {"torchrelay/tensorboard-image": "no.invalid/board"}
    board = {"logDir": "/logs", "ingressSpec": {"host": "a.invalid"}}
    waiting = role(pod={"nodeSelector": {"pool": "none"}})
    cluster.apply(
        job("arena", master=waiting, annotations={"torchrelay/tensorboard-logdir": "/logs", **image})
    )
    cluster.apply(kubedl_job(master=waiting, annotations={"kubedl.io/tensorboard-config": json.dumps(board)}))

    def urls():
        return cluster.job("arena").tensorboard, cluster.job().tensorboard

    path = f"/{cluster.namespace}/train"
    with OperatorProcess(tmp_path / "log", "--expose-tensorboard=node-port", "--expose-tensorboard=ingress"):
        until(lambda: urls()[0] and urls()[1] == f"http://a.invalid{path}")
        [port] = cluster.objects("services")["arena-tensorboard"]["spec"]["ports"]
        assert urls()[0].endswith(f":{port['nodePort']}")
        [deployment] = until(lambda: cluster.objects("deployments")).values()
        assert "0.0.0.0" in deployment["spec"]["template"]["spec"]["containers"][0]["command"]
        until(lambda: "train-tensorboard-0" in cluster.objects("pods"))
    with OperatorProcess(tmp_path / "log"):
        until(lambda: urls() == ("http://localhost:6006", f"http://localhost:6006{path}"))
    assert "nodePort" not in cluster.objects("services")["arena-tensorboard"]["spec"]["ports"][0]
    assert cluster.objects("ingresses") == {}
