"""A lax CRD can store a job with any type in any field. What reads stored jobs must still work."""

import copy
from contextlib import suppress
from datetime import datetime, timezone

import pytest

from tests.support.kubedl import kubedl_job
from torchrelay import InvalidJob, PyTorchJobBuilder
from torchrelay.client.info import describe_all
from torchrelay.dialects import registry
from torchrelay.dialects.output import declared_variables
from torchrelay.explain.facts import Facts
from torchrelay.explain.history_view import history_of
from torchrelay.explain.why import explain
from torchrelay.model.patch import three_way_merge

NOW = datetime(2026, 1, 1, tzinfo=timezone.utc)


def kubeflow_job():
    builder = PyTorchJobBuilder().name("train").image("i").command("train").gpu_count(1).priority("high")
    return builder.output("claim:/out").node_selectors({"a": "b"}).tolerations(["all"]).build().manifest()


def paths(value, path):
    yield path
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield from paths(value[key], (*path, key))


def stored_with(manifest, path, value):
    parent = stored = copy.deepcopy(manifest)
    stored["metadata"]["uid"] = "1"
    for key in path[:-1]:
        parent = parent[key]
    parent[path[-1]] = value
    return stored


@pytest.mark.parametrize("wrong", [10, "text", [10], {"key": []}], ids=repr)
@pytest.mark.parametrize("make", [kubeflow_job, kubedl_job])
def test_a_job_with_any_field_mistyped_is_listed_explained_and_corrected(make, wrong):
    good = make()
    for path in paths(good["spec"], ("spec",)):
        stored = stored_with(good, path, wrong)
        job = registry.outline(stored)
        with suppress(InvalidJob):
            registry.to_job(stored)
        [info] = describe_all([stored], [])
        assert info.name == explain(Facts(job, NOW)).name == history_of(job, NOW).name == "train", path
        assert all(isinstance(value, str) for value in declared_variables(job).values()), path
        assert registry.dialect_of(stored).is_ours(stored), path
        assert "spec" in registry.update_patch(
            stored, three_way_merge(stored, job, good, registry.dialect_of(stored).SUSPEND_PATH)
        ), path


def test_the_output_is_found_beside_a_mistyped_variable():
    env = ("spec", "pytorchReplicaSpecs", "Master", "template", "spec", "containers", 0, "env")
    job = registry.outline(stored_with(kubeflow_job(), (*env, -1, "value"), 10))
    assert declared_variables(job)["TORCHRELAY_OUTPUT"] == "/out/train"


def test_a_job_with_no_readable_role_is_a_clear_error_where_one_is_needed():
    job = registry.outline(stored_with(kubeflow_job(), ("spec", "pytorchReplicaSpecs"), []))
    with pytest.raises(InvalidJob, match=r"job train: spec\.pytorchReplicaSpecs: has no readable role"):
        assert job.chief
