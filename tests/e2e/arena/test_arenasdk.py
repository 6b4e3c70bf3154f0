"""Arena's own Python SDK, unmodified, through our `arena`."""

import os
import sys
from pathlib import Path

import pytest
from arenasdk.client.client import ArenaClient
from arenasdk.enums.types import ArenaErrorType, TrainingJobStatus, TrainingJobType
from arenasdk.exceptions.arena_exception import ArenaException
from arenasdk.logger.logger import LoggerBuilder
from arenasdk.training.pytorch_job_builder import PytorchJobBuilder

from tests.lab import BASE_IMAGE
from tests.support import until

PYTORCH = TrainingJobType.PytorchTrainingJob


@pytest.mark.exclusive  # Counts the nodes.
@pytest.mark.parametrize("backend", ["local", pytest.param("cluster", marks=pytest.mark.soak)], indirect=True)
def test_it_submits_gets_streams_logs_and_deletes(backend, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    arena = ArenaClient(os.environ.get("KUBECONFIG", ""), backend.namespace, "info", "arena-system")
    training = arena.training()
    job = (
        PytorchJobBuilder()
        .with_name("train")
        .with_image(BASE_IMAGE)
        .with_workers(2)
        .with_envs({"WORD": "hello"})
        .with_data_dirs({str(backend.folder): str(backend.folder)})
        .with_clean_task_policy("None")
        .with_command(
            f"'echo $WORD $RANK; until test -e {backend.folder}/end; do sleep 0.05; done; echo end'"
        )
        .build()
    )
    assert training.get("train", PYTORCH) is None
    assert "train created" in training.submit(job)
    with pytest.raises(ArenaException) as refused:
        training.submit(job)
    assert ArenaErrorType.TrainingJobExistError in vars(refused.value).values()

    until(lambda: training.get("train", PYTORCH).get_status() == TrainingJobStatus.TrainingJobRunning)
    info = training.get("train", PYTORCH)
    assert (info.get_type(), info.get_chief_name()) == (PYTORCH, "train-master-0")
    backend.open_gate("end")
    with (tmp_path / "log").open("w") as log:
        info.get_instances()[1].get_logs(LoggerBuilder().with_follow().with_tail(10).with_accepter(log))
    assert (tmp_path / "log").read_text() == "hello 1\nend\n"
    nodes = arena.nodes().all()
    assert len(nodes.get_normal_nodes()) == len(backend.client.nodes())

    training.delete("train", PYTORCH)
    assert training.get("train", PYTORCH) is None
