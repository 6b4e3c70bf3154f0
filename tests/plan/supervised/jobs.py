"""Supervised jobs for the miniature cluster."""

from tests.plan.supervised.world import World
from tests.support.manifests import job, role


def supervised(workers=2, *, retry=None, fewest=None, most=None, policy=None, **options):
    annotations = {f"torchrelay/{flag.replace('_', '-')}": value for flag, value in options.items()}
    return job(
        worker=role(["python", "train.py"], workers),
        annotations={"torchrelay/supervise": "true", **annotations},
        runPolicy={"backoffLimit": retry, **(policy or {})},
        elasticPolicy={"minReplicas": fewest, "maxReplicas": most or workers} if fewest else None,
    )


def training(workers=2, *, ranks_per_pod=1, **settings):
    """Its first attempt has taken a step."""
    world = World(supervised(workers, **settings), ranks_per_pod).settle()
    world.train()
    assert (world.status.state, world.state.attempt.number) == ("Running", 1)
    return world.settle()
