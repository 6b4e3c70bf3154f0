"""The agent's command line survives Katib's webhook, and an older release's agent can still be started."""

import json
import os
import subprocess
import sys
import zipfile

import pytest
from msgspec.structs import replace

from tests.plan.supervised.world import World
from tests.support import CHECKOUT
from tests.support.manifests import env_of, job, role
from torchrelay.dialects.expansion import expand
from torchrelay.plan.render import render_pod
from torchrelay.plan.render.supervised import AGENT_DIR
from torchrelay.protocol.launch import BUNDLE_FILE

SPY = """
import json, os
def supervise(bundle, settings, words):
    left = [name for name in os.environ if name.startswith("TORCHRELAY_ARGUMENT")]
    print(json.dumps([json.loads(settings)["scratch"], words, left]))
"""


def started(command, args=()):
    worker = role(command, args=list(args))
    return World(job(worker=worker, annotations={"torchrelay/supervise": "true"})).settle().job


def trainer(job):
    return render_pod(job, job.chief)["spec"]["containers"][0]


def as_katib_wraps(words):
    """`wrapWorkerContainer`, in Katib's pkg/webhook/v1beta1/pod/utils.go."""
    shell, words = (words[:2], words[2:]) if words[:2] == ["sh", "-c"] else (["sh", "-c"], words)
    return [*shell, " ".join([*words, "&&", "echo completed"])]


@pytest.mark.parametrize("katib", [False, True])
@pytest.mark.parametrize(
    ("command", "args"),
    [
        ([sys.executable, "train.py"], ["--name", "two words", ""]),
        (["torchrun", "train.py", "--lr=0.1"], []),
        (["bash", "-c"], ["cd /work && python 'train.py' > log"]),
    ],
)
def test_the_agent_gets_its_settings_and_the_users_words_whole(tmp_path, katib, command, args):
    source = CHECKOUT / "src/torchrelay"
    with zipfile.ZipFile(tmp_path / BUNDLE_FILE, "w") as bundle:
        bundle.write(source / "agent/__main__.py", "__main__.py")
        for name in ("protocol/launch.py", "protocol/variables.py"):
            bundle.write(source / name, f"torchrelay/{name}")
        for package in ("torchrelay", "torchrelay/agent", "torchrelay/protocol"):
            bundle.writestr(f"{package}/__init__.py", "")
        bundle.writestr("torchrelay/agent/startup.py", SPY)
    container = trainer(started(command, args))
    variables = {name: expand(value or "", {}) for name, value in env_of(container).items()}
    words = [*container["command"], *container.get("args", ())]
    words = [
        expand(word, variables).replace(AGENT_DIR, str(tmp_path))
        for word in (as_katib_wraps(words) if katib else words)
    ]

    answer, *rest = subprocess.check_output(words, env=os.environ | variables, text=True).splitlines()
    assert json.loads(answer) == ["/torchrelay/run", [*command, *args], []]
    assert rest == ["completed"] * katib


def test_a_job_with_an_older_agent_keeps_its_pods_and_new_ones_get_plain_arguments():
    world = World(job(worker=role(["python", "a b.py"]), annotations={"torchrelay/supervise": "true"}))
    new = world.settle().job
    state = replace(new.status.supervision, arguments_in_variables=False)
    old = replace(new, status=replace(new.status, supervision=state))

    *_, verb, settings, python, script = trainer(old)["command"]
    assert (verb, json.loads(settings)["job_uid"]) == ("supervise", old.metadata.uid)
    assert (python, script) == ("python", "a b.py")
    assert render_pod(old, old.chief)["metadata"] == render_pod(new, new.chief)["metadata"]
