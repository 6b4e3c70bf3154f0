"""PyTorchJobClient, on both backends."""

import logging
from concurrent.futures import ThreadPoolExecutor

import pytest
from kubernetes.client import V1ObjectMeta

from kubeflow.pytorchjob import Configuration, PyTorchJobClient, V1PyTorchJob, constants, utils
from tests.support import until
from tests.support.manifests import job, role


@pytest.fixture
def sdk(backend):
    return PyTorchJobClient()


def test_create_get_patch_and_delete(sdk, backend):
    namespace, manifest = backend.namespace, job(master=backend.role("gate end"))
    manifest["metadata"]["namespace"] = namespace
    created = sdk.create(manifest)
    assert sdk.get("train", namespace)["metadata"]["uid"] == created["metadata"]["uid"]
    assert [each["metadata"]["name"] for each in sdk.get(namespace=namespace)["items"]] == ["train"]
    assert sdk.get(namespace="elsewhere")["items"] == []

    patched = sdk.patch("train", V1PyTorchJob(metadata=V1ObjectMeta(namespace=namespace, labels={"a": "b"})))
    assert (patched["metadata"]["labels"], patched["spec"]) == ({"a": "b"}, created["spec"])
    assert sdk.delete("train", namespace)["status"] == "Success"
    assert sdk.get(namespace=namespace)["items"] == []


def test_errors_read_as_the_api_servers(sdk, backend):
    sdk.create(job(master=role()), backend.namespace)
    with pytest.raises(RuntimeError, match=r'(?s)\(409\)\nReason: Conflict.*"reason":"AlreadyExists"'):
        sdk.create(job(master=role()), backend.namespace)
    with pytest.raises(RuntimeError, match=r"(?s)Master\.replicas.*\(422\)"):
        sdk.patch("train", {"spec": {"pytorchReplicaSpecs": {"Master": {"replicas": 2}}}}, backend.namespace)
    for call in (sdk.get, sdk.delete, sdk.get_job_status, sdk.wait_for_job):
        with pytest.raises(RuntimeError, match=r"\(404\)\nReason: Not Found"):
            call("missing", backend.namespace)


def test_waiting(sdk, backend):
    namespace, seen = backend.namespace, []
    sdk.create(job(master=backend.role("gate end; exit 1", policy="Never")), namespace)
    sdk.wait_for_condition("train", ["Running"], namespace)
    assert (sdk.is_job_running("train", namespace), sdk.is_job_succeeded("train", namespace)) == (True, False)

    with pytest.raises(RuntimeError, match="Timeout waiting for PyTorchJob train") as timeout:
        sdk.wait_for_job(
            "train", namespace, timeout_seconds=0.3, polling_interval=0.1, status_callback=seen.append
        )
    assert timeout.value.args[1] == seen[-1]

    backend.open_gate("end")
    assert sdk.wait_for_job("train", namespace)["status"]["conditions"][-1]["type"] == "Failed"
    assert sdk.get_job_status("train", namespace) == "Failed"


def test_the_watch_table_ends_at_its_time_limit(sdk, backend, capsys):
    sdk.create(job(master=role(), runPolicy={"suspend": True}), backend.namespace)
    stamp = sdk.wait_for_condition("train", ["Suspended"], backend.namespace)["status"]["conditions"][-1][
        "lastTransitionTime"
    ]
    assert sdk.get(namespace=backend.namespace, watch=True, timeout_seconds=0.2) is None
    assert capsys.readouterr().out.splitlines() == [
        f"{'NAME':30} {'STATE':20} {'TIME':30}",
        f"{'train':30} {'Suspended':20} {stamp:30}",
    ]


def test_pods_and_their_logs(sdk, backend, caplog):
    caplog.set_level(logging.INFO)
    namespace, master = backend.namespace, backend.role("echo rank $RANK; gate end")
    master["template"]["spec"]["containers"].append(
        role(None, name="sidecar")["template"]["spec"]["containers"][0]
    )
    sdk.create(job(master=master, worker=backend.role("echo rank $RANK", 2)), namespace)
    backend.until_pods({"master-0": "Running", "worker-0": "Completed", "worker-1": "Completed"})

    assert sdk.get_pod_names("train", namespace) == {"train-master-0", "train-worker-0", "train-worker-1"}
    assert sdk.get_pod_names("train", namespace, master=True) == {"train-master-0"}
    assert sdk.get_pod_names("train", namespace, replica_type="Worker", replica_index=0) == {"train-worker-0"}
    assert sdk.get_pod_names("missing", namespace) is None
    assert sdk.get_logs("train", namespace, replica_type="worker") == "rank 1\nrank 2\n"
    assert "The logs of Pod train-worker-1:\n rank 2\n" in caplog.messages
    with pytest.raises(RuntimeError, match="Not found Pods"):
        sdk.get_logs("train", namespace, replica_index=9)

    with ThreadPoolExecutor() as threads:
        following = threads.submit(sdk.get_logs, "train", namespace, follow=True)
        until(lambda: "The logs of Pod train-master-0:\n rank 0" in caplog.messages)
        backend.open_gate("end")
        assert following.result() == "rank 0\n"


def test_following_logs_straight_after_create(sdk, backend):
    sdk.create(job(master=backend.role("echo started")), backend.namespace)
    assert sdk.get_logs("train", backend.namespace, follow=True) == "started\n"


def test_a_job_with_no_condition_yet_is_created(idle_cluster):
    sdk = PyTorchJobClient()
    sdk.create(job(master=role()), idle_cluster.namespace)
    assert sdk.get_job_status("train", idle_cluster.namespace) == "Created"


def test_each_way_to_name_the_cluster_also_reaches_the_official_apis(cluster, monkeypatch):
    lab, namespace = cluster.lab, cluster.namespace
    settings = Configuration(
        host=lab.server, api_key=dict.fromkeys(("authorization", "BearerToken"), f"Bearer {lab.token}")
    )
    settings.ssl_ca_cert = str(lab.ca_file)
    clients = [PyTorchJobClient()]
    clients[0].create(job(master=role()), namespace)
    clients[0].wait_for_job("train", namespace)
    assert clients[0].core_api
    monkeypatch.delenv("KUBECONFIG")
    clients += [PyTorchJobClient(str(lab.kubeconfig), "lab"), PyTorchJobClient(client_configuration=settings)]

    for sdk in clients:
        assert sdk.is_job_succeeded("train", namespace)
        [pod] = sdk.core_api.list_namespaced_pod(
            namespace, label_selector=utils.to_selector(utils.get_labels("train", True))
        ).items
        assert pod.metadata.name == "train-master-0"
        found = sdk.custom_api.get_namespaced_custom_object(
            constants.PYTORCHJOB_GROUP, "v1", namespace, constants.PYTORCHJOB_PLURAL, "train"
        )
        assert found["spec"]["runPolicy"] == {"suspend": False}


def test_the_official_apis_need_a_cluster(local):
    with pytest.raises(AttributeError, match="need a cluster"):
        _ = PyTorchJobClient().core_api
