"""Real local jobs with a history, and one of the real planner's."""

import shutil
from pathlib import Path

from msgspec.structs import replace

from tests.plan.scenes import at
from tests.plan.supervised.world import ECHO, World, supervised
from torchrelay.explain.history_view import history_of
from torchrelay.protocol.messages import Stack

STEPPER = Path(__file__).with_name("stepper.py")


def run_stepper(local, *fates, name="train", workers=2, flags=(), **env):
    shutil.copy(STEPPER, local.folder)
    local.cli(
        "run", f"--name={name}", f"--workers={workers}", "--retry=99", *flags, STEPPER.name, *fates, env=env
    )
    with local.client as client:
        return client.history(name)


def of_512_ranks():
    """64 pods of 8 in the miniature cluster: rank 300 raises, rank 511 hangs, and the job halves."""
    options = {"fewest": 32, "most": 64, "hang_after": "10m", "lost_after": "2h"}
    world = World(supervised(64, **options), ranks_per_pod=8)

    def settle(seconds=0):
        world.now += seconds
        for _ in range(5):
            world.round()

    def train(first_step, last_step, seconds):
        settle(20)
        for agent in (pod.agent for pod in world.pods.values() if pod.agent and pod.agent.running):
            agent.progress(began_at=world.now - agent.began_at, first_step=first_step)
        world.now += seconds
        world.train(last_step)
        settle()

    settle()
    settle(90)
    train(0, 2140, 3000)
    world.end_rank(300, error="RuntimeError: CUDA error: uncorrectable ECC error", place="train.py:88")
    world.end_ranks(error=ECHO)
    settle()
    train(2000, 5060, 4200)
    world.holder(511).agent.frames[511] = Stack(511, ["data.py:31 in read_shard", "train.py:80 in main"])
    settle(610)
    train(5000, 6800, 2400)
    world.edit(supervised(32, **options))
    settle()
    settle(130)
    train(6800, 8000, 3000)
    return replace(history_of(world.job, at(world.now)), namespace="research")
