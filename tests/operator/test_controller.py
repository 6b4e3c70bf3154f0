"""The controller against the real API server. No scheduler takes these pods, so none runs."""

import asyncio
import socket

import pytest

from tests.support import until
from tests.support.backends import OperatorProcess, api_path
from tests.support.manifests import job, role
from torchrelay import plan
from torchrelay.coordinator import Coordinator
from torchrelay.dialects import kubedl
from torchrelay.dialects.kubedl.dialect import KUBEDL
from torchrelay.kube import find_config
from torchrelay.kube.async_client import AsyncApi
from torchrelay.model.meta import controller_reference
from torchrelay.operator.controller import Controller
from torchrelay.operator.informers.children import OwnedInformers
from torchrelay.operator.informers.jobs import JobInformer, StaleJob
from torchrelay.operator.writes import WriteFactory

UNSCHEDULED = role(pod={"schedulerName": "nobody"})
THEIRS = "example.com/theirs"


def create(cluster, kind, manifest):
    return cluster.lab.request("POST", api_path(kind, cluster.namespace), manifest)["metadata"]


def create_kubedl_job(cluster, name):
    return create(cluster, "kubedljobs", job(name, master=UNSCHEDULED) | {"apiVersion": kubedl.API_VERSION})


def create_held_pod(cluster, name, owner, finalizers=(kubedl.FINALIZER,), kind=kubedl.KIND):
    """`owner` is a job's metadata."""
    metadata = {"name": name, "labels": KUBEDL.job_labels(owner["name"]), "finalizers": finalizers}
    if "uid" in owner:
        reference = controller_reference(kubedl.API_VERSION, kind, owner["name"], owner["uid"])
        metadata["ownerReferences"] = [reference]
    create(cluster, "pods", {"metadata": metadata, "spec": UNSCHEDULED["template"]["spec"]})


def delete(cluster, kind, name):
    cluster.lab.request("DELETE", f"{api_path(kind, cluster.namespace)}/{name}")


def finalizers(cluster):
    return {name: each["metadata"].get("finalizers", []) for name, each in cluster.objects("pods").items()}


async def eventually(condition):
    for _ in range(3000):
        if value := condition():
            return value
        await asyncio.sleep(0.03)
    raise AssertionError("timed out")


def test_no_pod_stays_terminating_whatever_became_of_its_job_while_no_operator_ran(idle_cluster, tmp_path):
    cluster = idle_cluster
    for name in ("gone", "replaced"):
        create_held_pod(cluster, f"of-{name}", create_kubedl_job(cluster, name))
        delete(cluster, "kubedljobs", name)
    create_kubedl_job(cluster, "replaced")
    create_held_pod(cluster, "orphaned", {"name": "left"})
    create_held_pod(cluster, "shared", {"name": "left"}, [THEIRS, kubedl.FINALIZER])
    create_held_pod(cluster, "tensorflow", {"name": "other", "uid": "1"}, kind="TFJob")
    for name in finalizers(cluster):
        delete(cluster, "pods", name)

    with OperatorProcess(tmp_path / "log"):
        left = {"shared": [THEIRS], "tensorflow": [kubedl.FINALIZER], "replaced-master-0": []}
        until(lambda: finalizers(cluster) == left)
    cluster.kubectl("patch", "pod", "shared", "--type=merge", '--patch={"metadata": {"finalizers": null}}')


@pytest.mark.exclusive  # Its operator serves all namespaces.
def test_a_kubedl_job_takes_no_pod_of_its_namesake_in_another_namespace(cluster):
    for _ in range(2):
        cluster.namespace = cluster.create_namespace()
        uid = create_kubedl_job(cluster, "train")["uid"]
        [pod] = until(lambda: cluster.objects("pods")).values()
        assert pod["metadata"]["ownerReferences"][0]["uid"] == uid


def test_what_is_forbidden_costs_one_line_and_is_taken_up_once_allowed(idle_cluster, tmp_path):
    cluster, log = idle_cluster, tmp_path / "log"

    def allow(name, groups):
        roles = f"/apis/rbac.authorization.k8s.io/v1/namespaces/{cluster.namespace}/role"
        rule = {"apiGroups": groups, "resources": ["*"], "verbs": ["*"]}
        binding = {"roleRef": {"kind": "Role", "name": name}, "subjects": [{"kind": "User", "name": "ada"}]}
        cluster.lab.request("POST", f"{roles}s", {"metadata": {"name": name}, "rules": [rule]})
        cluster.lab.request("POST", f"{roles}bindings", {"metadata": {"name": name}, **binding})

    allow("as-before", ["", "apps", "kubeflow.org"])
    create_held_pod(cluster, "held", create_kubedl_job(cluster, "hidden"))
    create_held_pod(cluster, "orphaned", {"name": "hidden"})
    metric = {"type": "Resource", "resource": {"name": "cpu", "target": {"type": "Utilization"}}}
    metric["resource"]["target"]["averageUtilization"] = 80
    scaled = {"minReplicas": 1, "maxReplicas": 2, "metrics": [metric]}
    create(cluster, "pytorchjobs", job(worker=UNSCHEDULED, elasticPolicy=scaled))
    config = cluster.write_kubeconfig(tmp_path / "config", {"token": cluster.lab.token, "as": "ada"})

    with OperatorProcess(log, "--config", config):
        held = {"held": [kubedl.FINALIZER], "orphaned": [], "train-worker-0": []}
        until(lambda: finalizers(cluster) == held)
        warning = "--field-selector=reason=FailedCreateHorizontalPodAutoscaler"
        [event] = until(lambda: cluster.objects("events", warning)).values()
        assert "give the operator permissions on horizontalpodautoscalers.autoscaling" in event["message"]
        assert cluster.job().state == "Created"

        allow("the-rest", ["autoscaling", kubedl.GROUP])
        until(
            lambda: cluster.objects("horizontalpodautoscalers") and "hidden-master-0" in finalizers(cluster)
        )
    refusals = [line for line in log.read_text().splitlines() if "until " in line]
    for what in (kubedl.API_VERSION, "HorizontalPodAutoscaler", "NetworkPolicy", "Ingress"):
        assert sum(what in line for line in refusals) == 1
    assert "cache interrupted" not in log.read_text()


def test_a_controller_writes_only_while_it_leads_and_may(idle_cluster):
    cluster, heard, checks = idle_cluster, [], []

    def status_stored(before, after):
        heard.append((after.name, len(before.status.conditions), len(after.status.conditions)))

    def may_write():
        checks.append(allowed)
        return allowed

    async def scenario(listener):
        nonlocal allowed
        async with AsyncApi(find_config(), may_write=may_write) as api:
            controller = Controller(api, cluster.namespace, plan.PlannerConfig(), Coordinator(listener))
            controller.metrics.status_stored = status_stored
            controller.metrics.job_deleted = lambda outline: heard.append(outline.name)
            watching = asyncio.create_task(controller.watch())
            for name in ("first", "second"):
                allowed, before = False, set(finalizers(cluster))
                create(cluster, "pytorchjobs", job(name, master=UNSCHEDULED))
                await eventually(lambda name=name: name in {each.key.name for each in controller._jobs})
                checks.clear()
                leading = asyncio.create_task(controller.lead())
                await eventually(lambda: len(checks) > 5)
                assert (cluster.status(name), set(finalizers(cluster))) == ({}, before)
                allowed = True
                await eventually(lambda name=name: f"{name}-master-0" in finalizers(cluster))
                if name == "second":
                    delete(cluster, "pytorchjobs", "first")
                    await eventually(lambda: "first" in heard)
                leading.cancel()
                await asyncio.wait([leading])
            watching.cancel()

    allowed = False
    with socket.create_server(("127.0.0.1", 0)) as listener:
        asyncio.run(scenario(listener))
    assert heard == [("first", 0, 1), ("second", 0, 1), "first"]


def test_a_write_made_for_an_older_view_changes_nothing_and_is_no_error(idle_cluster):
    cluster = idle_cluster
    create(cluster, "pytorchjobs", job(master=UNSCHEDULED))
    create_held_pod(cluster, "pod", {"name": "left"})

    async def scenario():
        async with AsyncApi(find_config()) as api:
            jobs = JobInformer(api, cluster.namespace, lambda *_: None)
            owned = OwnedInformers(api, cluster.namespace, "", lambda *_: None, lambda: None)
            for cache in (*jobs.informers.values(), *owned.pods.informers):
                listing = asyncio.create_task(cache.run())
                await cache.synced.wait()
                listing.cancel()  # The view stays as it is now.
            [stored], [pod] = jobs, owned.pods.informers[1].values()
            seen, writes = jobs.job(stored), WriteFactory(api, plan.PlannerConfig(), jobs, owned)

            for value in ("applied", "too late"):
                await writes.of(seen, plan.PatchJob({"metadata": {"annotations": {"a": value}}})).send()
                with pytest.raises(StaleJob):
                    jobs.get(stored.key)

            actions = [
                plan.RemoveFinalizer(pod, kubedl.FINALIZER),
                plan.DeleteChild(pod),
                plan.PatchChild(pod, {"metadata": {"labels": {"b": "c"}}}),
            ]
            for action in [*actions, plan.RemoveFinalizer(pod, kubedl.FINALIZER)]:
                await writes.of(seen, action).send()
            create_held_pod(cluster, "pod", {"name": "left"})
            for action in actions:
                await writes.of(seen, action).send()

    asyncio.run(scenario())
    assert cluster.objects("pytorchjobs")["train"]["metadata"]["annotations"] == {"a": "applied"}
    namesake = cluster.objects("pods")["pod"]["metadata"]
    assert (namesake["finalizers"], namesake["labels"]) == ([kubedl.FINALIZER], KUBEDL.job_labels("left"))
    assert "deletionTimestamp" not in namesake
