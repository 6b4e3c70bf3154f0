"""Real training from a manifest, on both backends."""

import re

import pytest

from tests.support import DIGITS
from tests.support.digits import assert_trained
from tests.support.manifests import job, role

TORCHRUN = ["torchrun", str(DIGITS), "--backend", "gloo"]


def test_torchrun_needs_no_flags(backend):
    trainer = role(TORCHRUN, policy="Never")
    backend.apply(job(master=trainer, worker=trainer, nprocPerNode=1))
    backend.cli("wait", "train")
    assert_trained(
        backend.cli("logs", "train").stdout + backend.cli("logs", "train", "-i", "worker-0", "-f").stdout, 2
    )


@pytest.mark.parametrize(
    ("workers", "policy", "world"),
    [
        (2, {"rdzvId": "run", "rdzvConf": [{"key": "timeout", "value": "90"}]}, 4),
        (1, {"standalone": True}, 2),
    ],
    ids=["c10d", "standalone"],
)
@pytest.mark.parametrize("backend", ["local", pytest.param("cluster", marks=pytest.mark.soak)], indirect=True)
def test_an_elastic_policy_is_all_that_torchrun_needs(backend, workers, policy, world):
    report = role(["torchrun", "--no-python", "sh", "-c", 'echo "rank $RANK/$WORLD_SIZE"'], workers)
    backend.apply(job(worker=report, elasticPolicy={"nProcPerNode": 2, **policy}))
    backend.cli("wait", "train")
    logs = "".join(backend.cli("logs", "train", "-f", "-i", f"worker-{n}").stdout for n in range(workers))
    assert sorted(re.findall(r"rank \d/\d", logs)) == [f"rank {rank}/{world}" for rank in range(world)]
