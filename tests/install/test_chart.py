"""The chart and `install` are one, and what they give is what the manual says."""

import json
import re
import subprocess

import pytest
import yaml

from scripts import chart
from tests.lab import tools
from tests.support.backends import refusal, run_cli
from torchrelay.install.manifests import VALUES_ANNOTATION, render
from torchrelay.install.settings import Settings

IMAGE = "lab.invalid/torchrelay@sha256:0f"
EVERYTHING = {
    "watchNamespace": "123",
    "replicas": 3,
    "gangSchedulerName": "volcano",
    "networkPolicies": True,
    "supervisedNetworkPolicies": False,
    "monitoring": True,
    "extraArgs": ["--bad-node-condition=GpuFault=True", '"{{ .x }}" <<image>>: #\né'],
    "resources": {"limits": {"memory": None, "cpu": "2"}},
    "imagePullSecrets": [{"name": "pull"}],
    "nodeSelector": {"pool": "true"},
    "tolerations": [{"operator": "Exists"}],
    "priorityClassName": "system-cluster-critical",
}


def helm(*arguments):
    if not (program := tools.find("helm")):
        pytest.skip("helm is missing; run 'python -m tests.lab install'")
    return subprocess.run([program, *map(str, arguments)], capture_output=True, text=True)


def by_identity(text):
    objects = [each for each in yaml.load_all(text, yaml.CSafeLoader) if each]
    for annotations in (each["metadata"].get("annotations", {}) for each in objects):
        if VALUES_ANNOTATION in annotations:
            annotations[VALUES_ANNOTATION] = json.loads(annotations[VALUES_ANNOTATION])
    return {
        (each["kind"], each["metadata"].get("namespace"), each["metadata"]["name"]): each for each in objects
    }


def test_the_chart_and_the_manuals_rbac_table_are_current():
    files = (file for file in chart.CHART.rglob("*") if file.is_file())
    written = {str(file.relative_to(chart.CHART)): file.read_text() for file in files}
    assert written == chart.chart_files(), "run 'make chart'"
    assert chart.MANUAL.read_text() == chart.with_rbac_table(chart.MANUAL.read_text()), "run 'make chart'"


@pytest.mark.parametrize(
    "values",
    [
        {},
        EVERYTHING,
        {"gangSchedulerName": "scheduler-plugins-scheduler", "crds": False, "replicas": 0, "trainjobs": True},
    ],
    ids=["defaults", "everything", "the other branches"],
)
def test_helm_gives_what_install_prints(values, tmp_path):
    file = tmp_path / "values.json"
    file.write_text(json.dumps({"image": IMAGE, **values}))
    helms = helm("template", "any", chart.CHART, "-n", "ops", "--no-hooks", "--values", file)
    assert helms.returncode == 0, helms.stderr
    ours = run_cli("install", "--print", "-n", "ops", "--values", file)
    assert by_identity(helms.stdout) == by_identity(ours.stdout)


@pytest.mark.parametrize(
    ("values", "advice"),
    [
        ({"image": ""}, "give --image"),
        ({"image": 'a" b'}, "is not a valid name"),
        ({"watchNamespace": "Research"}, "is not a valid name"),
        ({"replicas": "two"}, "the setting replicas"),
        ({"networkPolicy": True}, "did you mean 'networkPolicies'?"),
    ],
)
def test_both_refuse_bad_values(values, advice, tmp_path):
    file = tmp_path / "values.json"
    file.write_text(json.dumps({"image": IMAGE, **values}))
    assert advice in refusal("install", "--print", "--values", file)
    refused = helm("template", "any", chart.CHART, "--values", file)
    assert refused.returncode
    assert next(iter(values)) in refused.stderr


def test_for_one_namespace_nothing_is_cluster_wide_and_no_users_secret_is_read():
    settings = Settings().changed({"image": IMAGE, "crds": False, **EVERYTHING})
    objects = render(settings, "ops")
    assert {each["metadata"].get("namespace") for each in objects} == {"ops", "123"}

    everywhere = render(settings.changed({"watchNamespace": ""}), "ops")
    rules = [rule for each in (*objects, *everywhere) for rule in each.get("rules", ())]
    assert "*" not in json.dumps(rules)
    over_secrets = {
        (*rule["verbs"], *rule.get("resourceNames", ())) for rule in rules if "secrets" in rule["resources"]
    }
    assert over_secrets == {("create",), ("get", "torchrelay-operator-key")}


def test_the_manual_names_every_setting():
    named = set(re.findall(r"`(\w+)`", (chart.CHECKOUT / "docs/guides/install.md").read_text()))
    assert named >= Settings().values.keys()
