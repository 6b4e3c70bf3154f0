"""Secrets reach the script, and nothing else."""

import hashlib
import json

import pytest

from tests.jobspec.test_builder import BASE, built
from tests.support.manifests import job
from tests.support.supervised import python_role, supervised
from torchrelay import InvalidArguments
from torchrelay.agent.secrets import SecretMasker

VALUES = {"WHOLE": "hf_whole+0123/456789", "ONE": "wandb-one-0123456789", "file": "key-file-0123456789"}
SCRIPT = """
import hashlib, os
values = [os.environ["WHOLE"], os.environ["ONE"], open("/keys/file").read()]
print(hashlib.sha256(" ".join(values).encode()).hexdigest(), "OTHER" in os.environ, flush=True)
if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
    os.close(2)  # What the script itself prints is its own affair.
    raise PermissionError(f"refused: {values}")
"""


@pytest.mark.own_operator
def test_a_secrets_value_appears_nowhere_not_even_when_the_script_raises_it(cluster, project_in):
    project = project_in(cluster)
    for name, key in (("whole", "WHOLE"), ("one", "ONE"), ("keys", "file")):
        other = ["--from-literal=OTHER=1"] * (name == "one")
        cluster.kubectl("create", "secret", "generic", name, f"--from-literal={key}={VALUES[key]}", *other)
    cluster.kubectl("create", "serviceaccount", "trainer")
    project.write({"train.py": SCRIPT})
    flags = ["--env-from-secret=whole", "--env-from-secret=one:ONE", "--secret=keys:/keys"]
    flags.append("--service-account=trainer")

    commands = [
        project.run(*flags, "--dry-run"),
        cluster.submit(*flags, "--dry-run", "true"),
        project.run(*flags),
    ]
    assert f"{hashlib.sha256(' '.join(VALUES.values()).encode()).hexdigest()} False" in commands[-1].stdout
    assert "refused: ['***', '***', '***']" in cluster.job().supervision.last_cause.message
    assert cluster.objects("pods")["train-worker-0"]["spec"]["serviceAccountName"] == "trainer"

    commands += [cluster.cli(*words, "train") for words in (["get", "-e"], ["get", "-o", "yaml"], ["logs"])]
    seen = [
        *(each.stdout + each.stderr for each in commands),
        json.dumps(cluster.objects("pytorchjobs,pods,configmaps,events")),
        cluster.operator.log.read_text(),
    ]
    assert [value for value in VALUES.values() if value in "".join(seen)] == []


def test_so_it_is_with_a_manifests_secrets(cluster):
    for name, key in (("whole", "WHOLE"), ("one", "ONE"), ("keys", "file")):
        cluster.kubectl("create", "secret", "generic", name, f"--from-literal={key}={VALUES[key]}")
    (script := cluster.folder / "train.py").write_text(SCRIPT)
    one = {"name": "ONE", "valueFrom": {"secretKeyRef": {"name": "one", "key": "ONE"}}}
    role = python_role(cluster, script, env=[one], envFrom=[{"secretRef": {"name": "whole"}}])
    spec = role["template"]["spec"]
    spec["volumes"].append({"name": "keys", "projected": {"sources": [{"secret": {"name": "keys"}}]}})
    spec["containers"][0]["volumeMounts"].append(
        {"name": "keys", "mountPath": "/keys/file", "subPath": "file"}
    )
    cluster.apply(job(worker=role, annotations=supervised()))
    cluster.cli("wait", "train")
    assert "refused: ['***', '***', '***']" in cluster.job().supervision.last_cause.message
    stored = json.dumps(cluster.objects("pytorchjobs,events"))
    assert [value for value in VALUES.values() if value in stored] == []


@pytest.mark.parametrize(
    "content",
    [
        "[default]\naws_secret_access_key = KEY\n",
        '{"aws_secret_access_key": "KEY", "region": "eu"}',
        "machine example.org login me password KEY",
    ],
)
def test_a_key_inside_a_file_of_credentials_is_masked(content):
    key = "made/up+Key0123456789abcdef"
    secrets = SecretMasker([content.replace("KEY", key)])
    assert secrets.masked(f"bad aws_secret_access_key '{key}'") == "bad aws_secret_access_key '***'"


def test_a_port_is_no_password():
    assert built(*BASE, "--output=hdfs://names:8020/user/me@REALM", "train").args.output.endswith("REALM")


@pytest.mark.parametrize(
    "flag",
    [
        "--env-from-secret=TOKEN=hunter2",
        "--env-from-secret=hub:TOKEN=hunter2",
        "--secret=TOKEN=hunter2",
        "--secret=TOKEN=hunter2:/keys",
        "--output=s3://me:hunter2@bucket/runs",
        "--output=s3://me:a/hunter2@bucket/runs",
    ],
)
def test_a_value_in_place_of_a_reference_is_refused_and_not_repeated(flag):
    with pytest.raises(InvalidArguments) as caught:
        built(*BASE, flag, "train")
    assert flag.partition("=")[0] in str(caught.value)
    assert "hunter2" not in str(caught.value)
