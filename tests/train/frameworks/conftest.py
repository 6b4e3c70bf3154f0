import os
from multiprocessing import forkserver

import pytest

from tests.train.conftest import folder, launch, memory, s3, s3_server  # noqa: F401
from tests.train.frameworks.faults import run_script
from torchrelay.protocol.variables import NODE_VARIABLE, SNAPSHOT_DIRECTORY_VARIABLE, SNAPSHOT_FILES_VARIABLE

_SCRIPTS = [f"tests.train.frameworks.{name}_script" for name in ("hf", "hf_llama", "lightning")]


@pytest.fixture(scope="session")
def distilgpt2(tmp_path_factory):
    """Fetched before the test joins the cluster's network, which has no route out."""
    from huggingface_hub import snapshot_download

    home = tmp_path_factory.mktemp("distilgpt2")
    files = ["*config.json", "model.safetensors", "tokenizer.json", "vocab.json", "merges.txt"]
    snapshot_download("distilbert/distilgpt2", allow_patterns=files, local_dir=home)
    return home


@pytest.fixture(scope="session")
def _frameworks_server():
    """Apart from the one that other tests fork from, which is spared these imports."""
    server = forkserver.ForkServer()
    server.set_forkserver_preload(["pytest", "tests.train.launcher", *_SCRIPTS, "tests.train.frozen_heap"])
    return server


@pytest.fixture
def pods(memory):  # noqa: F811
    """The variables that give each rank a pod's memory of its own, on a node of its own."""
    memory.directory.mkdir()
    return {
        NODE_VARIABLE: list("abc"),
        "GROUP_RANK": list("012"),
        SNAPSHOT_DIRECTORY_VARIABLE: [memory.directory / pod for pod in "012"],
        SNAPSHOT_FILES_VARIABLE: [os.pathsep.join(map(str, memory.files[2 * pod :])) for pod in range(3)],
    }


@pytest.fixture
def train(launch, _frameworks_server, monkeypatch, tmp_path):  # noqa: F811
    """Starts a framework's script as the job's next attempt, with one rank a pod."""
    monkeypatch.setattr(forkserver, "connect_to_new_process", _frameworks_server.connect_to_new_process)
    pod = {"LOCAL_RANK": 0, "LOCAL_WORLD_SIZE": 1, "OMP_NUM_THREADS": 1, "TMPDIR": tmp_path}

    def start(framework, size=1, *, env=None, **arguments):
        return launch(run_script, size, env=pod | (env or {}), framework=framework, **arguments)

    return start
