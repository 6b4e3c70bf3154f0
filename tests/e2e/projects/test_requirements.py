"""`--requirements`, with wheels that are built here and no index."""

import os
import signal
import zipfile
from importlib.metadata import version

import psutil
import pytest

from tests.agent.conftest import pod  # noqa: F401
from tests.agent.harness import PYTHON, alive, wait_for
from tests.lab import BASE_IMAGE
from tests.support import until
from torchrelay.client.run_command import builder_for
from torchrelay.client.shipping import ship
from torchrelay.protocol.variables import REQUIREMENTS_VARIABLE

OFFLINE = "--no-index\n--find-links wheels\n"
SCRIPT = """
import greeting, importlib.util, subprocess, sys, iniconfig
fresh = subprocess.check_output([sys.executable, "-c", "import greeting; print(greeting.WORD)"], text=True)
print(greeting.WORD, fresh.strip(), subprocess.getoutput("greet"), iniconfig.WORD, sys.pth_has_run)
print("torch is at", importlib.util.find_spec("torch").origin)
"""


def build_wheel(folder, name, number, files, requires=(), entry_points=""):
    folder.mkdir(exist_ok=True)
    info = f"{name}-{number}.dist-info"
    metadata = [f"Metadata-Version: 2.1\nName: {name}\nVersion: {number}"]
    files = files | {
        f"{info}/METADATA": "\n".join([*metadata, *(f"Requires-Dist: {each}" for each in requires)]),
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        f"{info}/entry_points.txt": entry_points,
    }
    with zipfile.ZipFile(folder / f"{name}-{number}-py3-none-any.whl", "w") as wheel:
        for path, text in files.items():
            wheel.writestr(path, text)
        wheel.writestr(f"{info}/RECORD", "".join(f"{path},,\n" for path in [*files, f"{info}/RECORD"]))


def test_what_the_image_lacks_is_installed_beside_it(backend, project_in):
    project, before = project_in(backend), version("iniconfig")
    wheels = project.folder / "wheels"
    files = {
        "greeting.py": "WORD = 'hello'\ndef main(): print(WORD)",
        "a.pth": "import sys; sys.pth_has_run = 1",
    }
    build_wheel(
        wheels, "greeting", 1, files, ["torch", "iniconfig>=99"], "[console_scripts]\ngreet=greeting:main"
    )
    build_wheel(wheels, "iniconfig", 99, {"iniconfig.py": "WORD = 'newer'"})
    build_wheel(wheels, "torch", 99, {"torch.py": ""})
    project.write({"train.py": SCRIPT, "needs.txt": f"{OFFLINE}greeting"})

    if project.is_local:
        project.run("--requirements=needs.txt", "--detach")
    else:
        built, _ = ship(
            builder_for(["train.py"]).name("train").image(BASE_IMAGE).requirements("needs.txt").build(),
            project.folder,
        )
        manifest = backend.client.submit(built, dry_run=True)
        [trainer] = manifest["spec"]["pytorchReplicaSpecs"]["Worker"]["template"]["spec"]["containers"]
        trainer["securityContext"] = {"runAsUser": 1234, "readOnlyRootFilesystem": True}
        backend.client.backend.create(manifest, built.files)
    log = backend.cli("logs", "train", "-f").stdout

    assert "Successfully installed greeting-1 iniconfig-99\n" in log, log
    assert "hello hello hello newer 1\n" in log
    assert "/packages/" not in log.partition("torch is at")[2]
    assert backend.client.wait("train").supervision.attempt.cold_reason == ""
    assert version("iniconfig") == before


@pytest.mark.parametrize("backend", ["local", pytest.param("cluster", marks=pytest.mark.soak)], indirect=True)
def test_a_failure_is_one_of_set_up_and_a_second_torch_is_one(backend, project_in):
    project = project_in(backend)
    build_wheel(backend.folder / "wheels", "torch", 99, {"torch.py": ""})
    project.write({"needs.txt": f"--no-index\n--find-links {backend.folder}/wheels\ntorch==99"})
    flags = ["--supervise", "--retry=0", "--requirements=needs.txt", f"--data-dir={backend.folder}"]
    backend.submit(*flags, "--clean-task-policy=None", "echo training")

    cause = backend.client.wait("train").supervision.last_cause
    assert (cause.kind, "pip could not install" in cause.message) == ("SetupFailed", True)
    log = backend.cli("logs", "train").stdout
    assert ("is never replaced" in log, "training" in log) == (True, False)


@pytest.mark.parametrize("ending", ["installed", "terminated"])
def test_the_agent_reports_and_obeys_while_pip_is_slow(pod, tmp_path, ending):  # noqa: F811
    build_wheel(tmp_path / "wheels", "greeting", 1, {"greeting.py": "WORD = 'hello'"})
    os.mkfifo(needs := tmp_path / "needs.txt")
    files = {"train.py": "import greeting; print(greeting.WORD)"}
    agent = pod([PYTHON, "train.py"], files, env={REQUIREMENTS_VARIABLE: str(needs)}, warm_start=False)

    with needs.open("w") as pips_input:
        heard = len(agent.coordinator.reports)
        wait_for(lambda: len(agent.coordinator.reports) > heard + 1)
        assert not any(each.ready for each in agent.coordinator.reports)
        if ending == "terminated":
            family = [each.pid for each in psutil.Process(agent.process.pid).children(recursive=True)]
            agent.process.send_signal(signal.SIGTERM)
            assert agent.process.wait(60) == 128 + signal.SIGTERM
            until(lambda: family and not alive(family))
            return
        pips_input.write(f"--no-index\n--find-links {tmp_path}/wheels\ngreeting")
    agent.ready()
    assert agent.run(lines=1) == ["hello"]


def test_a_crash_of_pip_itself_is_reported_by_its_exception(local):
    (local.folder / "needs.txt").write_bytes(b"\xff\xfe\x00\xd8-\x00")  # UTF-16 that does not decode.
    (local.folder / "train.py").touch()
    local.cli("run", "--detach", "--name=train", "--retry=0", "--requirements=needs.txt", "train.py")
    message = local.client.wait("train").supervision.last_cause.message
    assert "pip itself crashed with UnicodeDecodeError: 'utf-16" in message
