"""Reaching a real API server in each way that people do, and failing to."""

import json
import os
import sys

import pytest

from tests.lab import BASE_IMAGE
from tests.support import until
from tests.support.backends import refusal
from tests.support.manifests import job, role
from torchrelay.install.rbac import EDITOR_PERMISSIONS


def list_as(cluster, user, **options):
    config = cluster.write_kubeconfig(cluster.folder / "config", user)
    return cluster.cli("--config", config, "list", **options)


def test_a_client_certificate_by_relative_path(idle_cluster):
    files = idle_cluster.lab.client_certificate("ada", ["system:masters"])
    certificate, key = (os.path.relpath(file, idle_cluster.folder) for file in files)
    assert "NAME" in list_as(idle_cluster, {"client-certificate": certificate, "client-key": key}).stdout


def test_a_token_file(idle_cluster):
    (idle_cluster.folder / "token").write_text(f"{idle_cluster.lab.token}\n")
    assert "NAME" in list_as(idle_cluster, {"tokenFile": "token"}).stdout


def test_an_exec_plug_in(idle_cluster):
    version = "client.authentication.k8s.io/v1"
    answer = {"apiVersion": version, "kind": "ExecCredential", "status": {"token": idle_cluster.lab.token}}
    plug_in = {
        "apiVersion": version,
        "command": "echo",
        "args": [json.dumps(answer)],
        "interactiveMode": "Never",
    }
    assert "NAME" in list_as(idle_cluster, {"exec": plug_in}).stdout


@pytest.mark.parametrize(
    ("user", "advice"), [({"token": "wrong"}, "log in"), ({"token": None, "as": "nobody"}, "forbidden")]
)
def test_refused_credentials_are_one_line(idle_cluster, user, advice):
    user = user | {"token": user["token"] or idle_cluster.lab.token}
    [line] = list_as(idle_cluster, user, code=1).stderr.splitlines()
    assert advice in line


def test_in_a_pod_the_service_account_and_its_namespace_are_used(cluster):
    cluster.kubectl(
        "create",
        "rolebinding",
        "all",
        "--clusterrole=cluster-admin",
        f"--serviceaccount={cluster.namespace}:default",
    )
    sdk = "from kubeflow.pytorchjob import *; print(PyTorchJobClient().get('train')['metadata']['namespace'])"
    cluster.apply(job(master=cluster.role(f'torchrelay list && {sys.executable} -c "{sdk}"', policy="Never")))
    *_, listed, namespace = cluster.cli("logs", "train", "-f").stdout.splitlines()
    assert (listed.split()[0], namespace) == ("train", cluster.namespace)


def test_the_edit_role_suffices_to_create_a_jobs_files_which_go_with_the_job(idle_cluster):
    """It has no permission on finalizers, which OpenShift demands for `blockOwnerDeletion`."""
    cluster = idle_cluster
    config = cluster.user_with(*(right.rule for right in EDITOR_PERMISSIONS), cluster_role="edit")
    (project := cluster.folder / "project").mkdir()
    (project / "train.py").write_text("print(1)\n")
    flags = ("--name=train", f"--image={BASE_IMAGE}", "--detach")
    cluster.cli("--config", config, "run", *flags, "train.py", cwd=project)

    def owned():
        files = cluster.objects("configmaps,secrets").values()
        return [each for each in files if each["metadata"].get("ownerReferences")]

    assert owned()
    cluster.kubectl("delete", "pytorchjobs.kubeflow.org/train")
    until(lambda: not owned(), "the garbage collector")


def test_a_refused_exec_names_the_permissions_that_make_it_work(cluster):
    cluster.apply(job(master=cluster.role("gate never")))
    cluster.until_pods({"master-0": "Running"})

    def attach_with(*verbs, **options):
        rule = {"apiGroups": [""], "resources": ["pods/exec"], "verbs": verbs}
        config = cluster.user_with(rule, *(right.rule for right in EDITOR_PERMISSIONS), cluster_role="view")
        return cluster.cli("--config", config, "attach", "train", "echo", "hello", input="", **options)

    assert "'get' and 'create' on pods/exec" in attach_with("create", code=1).stderr
    assert attach_with("get", "create").stdout == "hello\n"


def test_the_servers_warning_is_shown_once(idle_cluster):
    idle_cluster.kubectl(
        "label", "namespace", idle_cluster.namespace, "pod-security.kubernetes.io/warn=restricted"
    )
    pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "a"}, "spec": role()["template"]["spec"]}
    [line] = idle_cluster.apply([pod, job(master=role())]).stderr.splitlines()
    assert 'the cluster warns: would violate PodSecurity "restricted:latest"' in line


def test_a_missing_namespace_creates_no_job_at_all(idle_cluster):
    second = job("second", master=role())
    second["metadata"]["namespace"] = "missing"
    line = refusal("apply", "-f", "-", input=json.dumps([job(master=role()), second]))
    assert 'namespaces "missing" not found' in line
    assert idle_cluster.objects("pytorchjobs") == {}


@pytest.mark.exclusive  # Deletes the CRDs.
def test_with_no_crd_every_command_says_how_to_install_it(idle_cluster):
    idle_cluster.kubectl("delete", "crd", "pytorchjobs.kubeflow.org", "pytorchjobs.training.kubedl.io")
    try:
        until(lambda: idle_cluster.cli("list", code=None).returncode)
        for command in (["list"], ["get", "train"], ["wait", "train"], ["operator"], ["apply", "-f", "-"]):
            assert "install --crds-only" in refusal(*command, input=json.dumps(job(master=role())))
    finally:
        idle_cluster.cli("install", "--crds-only")
    idle_cluster.apply(job(master=role()))
    assert "pytorchjobs.kubeflow.org applied\n" in idle_cluster.cli("install", "--crds-only").stdout
    assert list(idle_cluster.objects("pytorchjobs")) == ["train"]
