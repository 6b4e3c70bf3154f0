"""The SDK's models, constants and helpers."""

import inspect
import subprocess
import sys
from datetime import datetime, timezone

import pytest
from kubernetes.client import V1Container, V1ObjectMeta, V1PodSpec, V1PodTemplateSpec

import kubeflow.pytorchjob as sdk
from kubeflow.pytorchjob import constants, models, utils
from kubeflow.pytorchjob.models.base import to_wire

FIELDS = {
    "V1PyTorchJob": "api_version kind metadata spec status",
    "V1PyTorchJobList": "api_version items! kind metadata",
    "V1PyTorchJobSpec": "active_deadline_seconds backoff_limit clean_pod_policy "
    "pytorch_replica_specs! ttl_seconds_after_finished",
    "V1ReplicaSpec": "replicas restart_policy template",
    "V1JobStatus": "completion_time conditions! last_reconcile_time replica_statuses! start_time",
    "V1JobCondition": "last_transition_time last_update_time message reason status! type!",
    "V1ReplicaStatus": "active failed succeeded",
}


@pytest.mark.parametrize("name", FIELDS)
def test_a_models_fields(name):
    model = getattr(sdk, name)
    assert model is getattr(models, name)
    fields = FIELDS[name].replace("!", "").split()
    assert (
        list(inspect.signature(model).parameters)
        == list(model.attribute_map)
        == list(model.swagger_types)
        == fields
    )
    assert model(*fields).to_dict() == dict(zip(fields, fields, strict=True))
    assert model(*fields) == model(*fields) != model(*reversed(fields))

    for field in fields:
        instance = model(*fields)
        if f"{field}!" in FIELDS[name]:
            with pytest.raises(ValueError, match=f"`{field}`, must not be `None`"):
                setattr(instance, field, None)
            with pytest.raises(ValueError, match=field):
                model(**{each: "x" for each in fields if each != field})
        else:
            setattr(instance, field, None)
            assert instance.to_dict()[field] is None
            assert f"'{field}': None" in instance.to_str()


def test_the_wire_form_is_camel_case_with_nothing_unset():
    template = V1PodTemplateSpec(
        spec=V1PodSpec(containers=[V1Container(name="pytorch", image_pull_policy="Never")])
    )
    condition = sdk.V1JobCondition(datetime(2026, 1, 2, tzinfo=timezone.utc), status="True", type="Created")
    model = sdk.V1PyTorchJob(
        metadata=V1ObjectMeta(generate_name="a-", labels={"snake_case": "kept"}),
        spec=sdk.V1PyTorchJobSpec(
            backoff_limit=0, pytorch_replica_specs={"Master": sdk.V1ReplicaSpec(template=template)}
        ),
        status=sdk.V1JobStatus(conditions=[condition], replica_statuses={}),
    )
    pod = {"spec": {"containers": [{"name": "pytorch", "imagePullPolicy": "Never"}]}}
    assert to_wire(model) == {
        "metadata": {"generateName": "a-", "labels": {"snake_case": "kept"}},
        "spec": {"backoffLimit": 0, "pytorchReplicaSpecs": {"Master": {"template": pod}}},
        "status": {
            "conditions": [
                {"lastTransitionTime": "2026-01-02T00:00:00+00:00", "status": "True", "type": "Created"}
            ],
            "replicaStatuses": {},
        },
    }
    assert model.to_dict()["metadata"]["generate_name"] == "a-"


def test_labels_and_selectors():
    base = "group-name=kubeflow.org,controller-name=pytorch-operator,pytorch-job-name=a"
    assert utils.to_selector(utils.get_labels("a")) == base
    assert utils.to_selector(utils.get_labels("a", True, "Worker", 0)) == (
        f"{base},job-role=master,pytorch-replica-type=worker,pytorch-replica-index=0"
    )


def test_the_default_namespace_is_the_pods_or_default(monkeypatch, tmp_path):
    monkeypatch.setattr(utils.utils, "_SECRETS", tmp_path / "secrets")
    assert (utils.is_running_in_k8s(), utils.get_default_target_namespace()) == (False, "default")
    (tmp_path / "secrets/serviceaccount").mkdir(parents=True)
    (tmp_path / "secrets/serviceaccount/namespace").write_text("team\n")
    assert (utils.is_running_in_k8s(), utils.get_current_k8s_namespace()) == (True, "team")
    assert utils.set_pytorchjob_namespace(sdk.V1PyTorchJob()) == "team"
    assert utils.set_pytorchjob_namespace({"metadata": {"namespace": "own"}}) == "own"


def test_constants():
    assert (constants.PYTORCHJOB_GROUP, constants.PYTORCHJOB_KIND, constants.PYTORCHJOB_PLURAL) == (
        "kubeflow.org",
        "PyTorchJob",
        "pytorchjobs",
    )
    assert constants.APISERVER_TIMEOUT == 120
    script = "from kubeflow.pytorchjob.constants import constants as c\n"
    script += "print(c.PYTORCHJOB_VERSION, c.PYTORCH_LOGLEVEL)"
    for env, expected in (
        ({}, "v1 INFO\n"),
        ({"PYTORCHJOB_VERSION": "v2", "PYTORCHJOB_LOGLEVEL": "debug"}, "v2 DEBUG\n"),
    ):
        assert subprocess.check_output([sys.executable, "-c", script], env=env, text=True) == expected
