"""Gangs, autoscalers, network policies and adoption."""

from fractions import Fraction

import msgspec
import pytest
from msgspec.structs import replace

from tests.plan.scenes import at, pod
from tests.plan.supervised.world import supervised, training
from tests.support.kubedl import kubedl_job
from tests.support.manifests import job, role
from torchrelay import plan
from torchrelay.dialects.registry import to_job
from torchrelay.model.meta import AuxiliaryResource
from torchrelay.model.patch import merge_patch
from torchrelay.model.pod import PodSpec
from torchrelay.model.units import format_quantity, parse_quantity
from torchrelay.plan.render import render_pod, render_tensorboard

VOLCANO = plan.PlannerConfig(gang_scheduler="volcano")
PLUGINS = plan.PlannerConfig(gang_scheduler="coscheduler")
METRICS = {"minReplicas": 1, "maxReplicas": 4, "metrics": [{"type": "Resource"}]}


def decide(manifest, config=plan.CLUSTER, *resources, pods=()):
    seen = [msgspec.convert(each, AuxiliaryResource) for each in resources]
    return plan.plan(to_job(manifest), plan.Observed(pods, auxiliary_resources=seen), at(0), config)


def actions(decided, kind):
    return [each for each in decided.actions if isinstance(each, kind)]


def put(decided):
    return [each.manifest for each in actions(decided, plan.ApplyChild)]


def gang_job(**policy):
    master = role(resources={"limits": {"cpu": 4, "nvidia.com/gpu": 1}, "requests": {"cpu": "500m"}})
    worker = role(replicas=3, resources={"requests": {"cpu": 2, "memory": "1.5Gi"}})
    return job(
        master=master, worker=worker, annotations={"team": "a"}, runPolicy={"schedulingPolicy": policy}
    )


@pytest.mark.parametrize(
    ("config", "policy", "spec"),
    [
        (
            VOLCANO,
            {},
            {
                "minMember": 4,
                "minResources": {"cpu": "6500m", "nvidia.com/gpu": "1", "memory": "4608Mi"},
                "queue": "default",
            },
        ),
        (
            VOLCANO,
            {"minAvailable": 1, "queue": "q", "priorityClass": "high", "scheduleTimeoutSeconds": 9},
            {
                "minMember": 1,
                "minResources": {"cpu": "500m", "nvidia.com/gpu": "1"},
                "queue": "q",
                "priorityClassName": "high",
            },
        ),
        (
            PLUGINS,
            {"minAvailable": 99, "queue": "q", "minResources": {"cpu": 3}, "scheduleTimeoutSeconds": 9},
            {"minMember": 4, "minResources": {"cpu": "3"}, "scheduleTimeoutSeconds": 9},
        ),
    ],
)
def test_the_pod_group_of_each_scheduler(config, policy, spec):
    [group] = put(decide(gang_job(**policy), config))
    assert (group["metadata"]["name"], group["metadata"]["annotations"], group["spec"]) == (
        "train",
        {"team": "a"},
        spec,
    )


@pytest.mark.parametrize(
    ("config", "phase", "pods"),
    [
        (VOLCANO, None, 0),
        (VOLCANO, "", 0),
        (VOLCANO, "Pending", 0),
        (VOLCANO, "Inqueue", 4),
        (PLUGINS, None, 0),
        (PLUGINS, "", 4),
    ],
)
def test_no_pod_is_made_without_its_group_or_before_volcano_admits_it(config, phase, pods):
    [group] = put(decide(gang_job(), config))
    decided = decide(gang_job(), config, *([] if phase is None else [group | {"status": {"phase": phase}}]))
    assert (len(actions(decided, plan.CreatePod)), len(put(decided))) == (pods, phase is None)


def test_pods_join_the_group_and_keep_a_scheduler_of_their_own_with_a_warning():
    manifest = job(master=role(), worker=role(pod={"schedulerName": "mine"}))
    master, worker = (render_pod(to_job(manifest), each, VOLCANO) for each in to_job(manifest).replicas())
    assert worker["metadata"]["annotations"] == {
        "scheduling.k8s.io/group-name": "train",
        "volcano.sh/task-spec": "worker",
    }
    assert (master["spec"]["schedulerName"], worker["spec"]["schedulerName"]) == ("volcano", "mine")
    assert [(each.type, each.reason) for each in decide(manifest, VOLCANO).events] == [
        ("Warning", "SetPodTemplateSchedulerName")
    ]
    labels = render_pod(to_job(manifest), to_job(manifest).chief, PLUGINS)["metadata"]["labels"]
    assert labels["scheduling.x-k8s.io/pod-group"] == "train"


def test_a_policy_with_no_gang_scheduler_is_warned_of():
    assert [(each.type, each.reason) for each in decide(gang_job(queue="q")).events] == [
        ("Warning", "GangNotInEffect")
    ]


def test_an_elastic_gang_is_its_smallest_size_and_kubedls_roles_are_gangs_of_their_own():
    assert [each["spec"]["minMember"] for each in put(decide(supervised(4, fewest=2), VOLCANO))] == [2]
    groups = put(decide(kubedl_job(ai_master=role(), master=role(), worker=role(replicas=3)), VOLCANO))
    assert {each["metadata"]["name"]: each["spec"]["minMember"] for each in groups} == {
        "train-master": 1,
        "train-worker": 3,
    }


def test_a_group_keeps_the_queue_that_it_was_moved_to():
    [group] = put(decide(gang_job(), VOLCANO))
    [again] = put(decide(gang_job(minAvailable=2), VOLCANO, merge_patch(group, {"spec": {"queue": "moved"}})))
    assert (again["spec"]["queue"], again["spec"]["minMember"]) == ("moved", 2)


def test_an_autoscaler_targets_the_job_and_is_corrected_when_it_drifts():
    manifest = job(worker=role(), elasticPolicy=METRICS)
    [scaler] = put(decide(manifest))
    assert scaler["spec"] == METRICS | {
        "scaleTargetRef": {"apiVersion": "kubeflow.org/v1", "kind": "PyTorchJob", "name": "train"}
    }
    assert put(decide(manifest, plan.CLUSTER, merge_patch(scaler, {"spec": {"behavior": {}}}))) == []
    assert put(decide(manifest, plan.CLUSTER, merge_patch(scaler, {"spec": {"maxReplicas": 9}}))) == [scaler]


@pytest.mark.parametrize(
    ("change", "gone"),
    [
        ({"spec": {"runPolicy": {"suspend": True}}}, {"HorizontalPodAutoscaler", "PodGroup"}),
        (
            {"status": {"conditions": [{"type": "Failed", "status": "True"}]}},
            {"HorizontalPodAutoscaler", "PodGroup"},
        ),
        ({"spec": {"elasticPolicy": {"metrics": None}}}, {"HorizontalPodAutoscaler"}),
    ],
)
def test_addons_go_when_the_job_has_no_more_use_for_them(change, gone):
    manifest = job(worker=role(), elasticPolicy=METRICS)
    decided = decide(merge_patch(manifest, change), VOLCANO, *put(decide(manifest, VOLCANO)))
    assert ({each.kind for each in actions(decided, plan.DeleteChild)}, put(decided)) == (
        gone,
        [],
    )


def test_a_network_policy_comes_before_the_pods_and_opens_only_other_declared_ports():
    ports = [{"name": "pytorchjob-port", "containerPort": 29500}, {"containerPort": 9090}]
    manifest, config = job(master=role(ports=ports)), plan.PlannerConfig(network_policies=True)
    first = decide(manifest, config)
    [policy] = put(first)
    own = policy["spec"]["podSelector"]
    assert (
        own["matchLabels"].items()
        <= render_pod(to_job(manifest), to_job(manifest).chief)["metadata"]["labels"].items()
    )
    assert policy["spec"]["ingress"] == [
        {"from": [{"podSelector": own}]},
        {"ports": [{"port": 9090, "protocol": "TCP"}]},
    ]
    assert [len(actions(each, plan.CreatePod)) for each in (first, decide(manifest, config, policy))] == [
        0,
        1,
    ]


def test_by_default_only_a_supervised_job_gets_a_policy_and_none_that_would_stop_it():
    config, annotations = (
        plan.PlannerConfig(supervised_network_policies=True),
        {"torchrelay/supervise": "true"},
    )
    exporter = {"name": "a", "image": "a", "restartPolicy": "Always", "ports": [{"containerPort": 9400}]}
    worker = role(pod={"initContainers": [exporter]}, metadata={"annotations": {"prometheus.io/port": "80"}})
    [policy] = put(decide(job(worker=worker, annotations=annotations), config))
    assert policy["spec"]["ingress"] == [{"from": [{"podSelector": policy["spec"]["podSelector"]}]}]
    [asked_for] = put(
        decide(job(worker=worker, annotations=annotations), plan.PlannerConfig(network_policies=True))
    )
    assert [each["port"] for each in asked_for["spec"]["ingress"][1]["ports"]] == [80, 9400]
    assert policy["spec"]["policyTypes"] == ["Ingress"]  # Agents call the operator, never the reverse.

    board = to_job(job(worker=worker, annotations=annotations | {"torchrelay/tensorboard-logdir": "/logs"}))
    labels = render_tensorboard(board)["spec"]["template"]["metadata"]["labels"]
    assert not policy["spec"]["podSelector"]["matchLabels"].items() <= labels.items()

    assert put(decide(job(worker=worker), config)) == []
    assert put(decide(job(worker=role(pod={"hostNetwork": True}), annotations=annotations), config)) == []
    observed = plan.Observed(credential="c", unavailable_kinds=["NetworkPolicy"])
    without = plan.plan(to_job(supervised()), observed, at(0), config)
    assert (put(without), len(actions(without, plan.CreatePod))) == ([], 2)
    assert "NoNetworkPolicy" in [each.reason for each in without.events]


def test_the_older_operators_pods_are_labelled_and_kept():
    older = pod("master-0")
    older = replace(older, metadata=replace(older.metadata, labels={"group-name": "kubeflow.org"}))
    decided = decide(job(master=role()), pods=[older])
    [mark] = actions(decided, plan.PatchChild)
    assert mark.patch["metadata"]["labels"]["training.kubeflow.org/replica-type"] == "master"
    assert (actions(decided, plan.CreatePod | plan.DeleteChild), decided.status.state) == ([], "Running")


def test_a_suspended_job_is_active_for_its_queue_until_its_pods_have_saved():
    world = training()
    world.edit(supervised(policy={"suspend": True}))
    assert world.settle(5).status.replica_statuses["Worker"].active == 2
    world.end_ranks(exit_code=0)
    assert world.settle().status.replica_statuses["Worker"].active == 0


def test_the_operators_template_replaces_the_waiter():
    template = [
        {"name": "wait", "image": "{{.InitContainerImage}}", "args": ["{{.MasterAddr}}", "x{{.MaxTries}}"]}
    ]
    ours = to_job(job(master=role(), worker=role()))
    worker = render_pod(
        ours,
        list(ours.replicas())[1],
        plan.PlannerConfig(waiter=plan.InitContainerConfig("tools:1", 7, template)),
    )
    assert worker["spec"]["initContainers"][0].pop("resources")["requests"]
    assert worker["spec"]["initContainers"] == [
        {"name": "wait", "image": "tools:1", "args": ["train-master-0", "x7"]}
    ]


@pytest.mark.parametrize(
    ("written", "amount", "sum_of_two"),
    [
        ("250m", Fraction(1, 4), "500m"),
        (0.5, Fraction(1, 2), "1"),
        ("1e3", 1000, "2000"),
        ("512Mi", 2**29, "1Gi"),
        ("1k", 1000, "2000"),
    ],
)
def test_quantities(written, amount, sum_of_two):
    assert parse_quantity(written) == amount
    assert format_quantity(2 * parse_quantity(written)) == sum_of_two


@pytest.mark.parametrize(
    ("policy", "whole", "lacking"),
    [
        ({}, {"cpu": "6500m", "nvidia.com/gpu": "1", "memory": "4608Mi"}, {"cpu": "2", "memory": "1536Mi"}),
        ({"minResources": {"cpu": 5}}, {"cpu": "5"}, {"cpu": "500m"}),
        ({"minResources": {"cpu": 4}}, {"cpu": "4"}, None),
    ],
)
def test_a_gang_that_volcano_sends_back_to_pending_asks_only_for_what_it_lacks(policy, whole, lacking):
    manifest, placed = gang_job(**policy), PodSpec(node_name="node")
    survivors = [replace(pod(name), spec=placed) for name in ("master-0", "worker-0", "worker-1")]
    pods = [*survivors, replace(pod("worker-2", deleting=True), spec=placed)]
    [group] = put(decide(manifest, VOLCANO))
    assert not put(decide(manifest, VOLCANO, group | {"status": {"phase": "Running"}}, pods=pods))
    [lowered] = put(decide(manifest, VOLCANO, group | {"status": {"phase": "Pending"}}, pods=pods))
    assert (lowered["spec"]["minMember"], lowered["spec"].get("minResources")) == (4, lacking)
    [restored] = put(decide(manifest, VOLCANO, lowered | {"status": {"phase": "Inqueue"}}, pods=survivors))
    assert restored["spec"]["minResources"] == whole
