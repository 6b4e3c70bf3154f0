"""What a resize and a stream of faults cost a script that uses Session. Run it with `make bench`, as root."""

import itertools
import sys
import time

from benchmarks.backends import cluster_backend, running, trainer
from benchmarks.steps import ENDLESS, Steps, show
from tests.support import until
from tests.support.supervised import supervised

SIZES = (3, 2) * 3
TRAIN_SECONDS = 2
STORM_SECONDS = 300
FAULT_EVERY_SECONDS = 10


def resumable(backend, steps, *launcher, **options):
    flags = [*ENDLESS, f"--checkpoints={steps.folder}/saved", "--save-every=1s"]
    return trainer(backend, *launcher, steps.script, *flags, **options)


def pauses(backend, steps):
    """From the last step at one size to the first at the next: those of growing, and those of shrinking."""
    found = []
    steps.first(begun_after=0, world_size=2)
    for size in SIZES:
        time.sleep(TRAIN_SECONDS)
        asked_at = time.time()
        backend.cli("scale", "train", f"--workers={size}")
        first = steps.first(begun_after=asked_at, world_size=size)
        found.append(first.time - max(each.time for each in steps.read() if each.began < asked_at))
    return found[::2], found[1::2]


def compare_resizes(backend):
    print("\nThe pause of a resize between two and three nodes:")
    sizes = {"minReplicas": 2, "maxReplicas": 3}
    steps = Steps(backend.folder, "resumable.py")
    with running(
        backend, worker=resumable(backend, steps, replicas=2), annotations=supervised(), elasticPolicy=sizes
    ):
        growing, shrinking = pauses(backend, steps)
    ours = show("supervised, growing", growing), show("supervised, shrinking", shrinking)

    # digits.py, as a Session would save and exit where torchrun expects its ranks to die.
    steps = Steps(backend.folder)
    own_store = [{"name": "TORCH_DISABLE_SHARE_RDZV_TCP_STORE", "value": "1"}]
    role = trainer(backend, steps.script, *ENDLESS, program="torchrun", replicas=2, env=own_store)
    with running(backend, worker=role, elasticPolicy=sizes | {"maxRestarts": 99}, nprocPerNode="1"):
        growing, shrinking = pauses(backend, steps)
    show("torchrun's elastic mode, growing", growing, ours[0])
    show("torchrun's elastic mode, shrinking", shrinking, ours[1])


def useful_steps(backend, faults, device_seconds):
    """How far the optimizer's own count gets, so that a step which is done again counts once."""
    steps = Steps(backend.folder, "resumable.py", device_seconds)
    worker = resumable(backend, steps, replicas=2)
    with running(backend, worker=worker, annotations=supervised(), backoffLimit=99):
        began = steps.first(begun_after=0).time
        for number, fault in zip(range(STORM_SECONDS // FAULT_EVERY_SECONDS), itertools.cycle(faults)):
            time.sleep(max(0, began + (number + 0.5) * FAULT_EVERY_SECONDS - time.time()))
            fault(backend, steps, number // 2 % 2)
        time.sleep(max(0, began + STORM_SECONDS - time.time()))
        return max(each.count for each in steps.read() if each.time <= began + STORM_SECONDS)


def kill(backend, steps, turn):
    def tries():
        try:
            return steps.kill(turn % steps.read()[-1].world_size)
        except LookupError:
            return None

    until(tries, "a rank to kill")


def evict(backend, _, turn):
    backend.evict([each.name for each in backend.job().instances if each.status != "Terminating"][turn])


def compare_goodput(backend, label, device_seconds):
    print(f"\nUseful steps in {STORM_SECONDS} s on two nodes, with a save every second, {label}:")
    calm = useful_steps(backend, [], device_seconds)
    print(f"  undisturbed: {calm}", flush=True)
    stormy = useful_steps(backend, [kill, evict], device_seconds)
    print(
        f"  a kill or an eviction every {FAULT_EVERY_SECONDS} s: {stormy} ({stormy / calm:.0%})", flush=True
    )


def main(parts):
    with cluster_backend() as backend:
        if "resize" in parts:
            compare_resizes(backend)
        if "goodput" in parts:
            compare_goodput(backend, "each step waiting 50 ms as for a GPU", 0.05)
        if "busy" in parts:
            compare_goodput(backend, "the ranks using both cores", 0)


if __name__ == "__main__":
    main(sys.argv[1:] or ["resize", "goodput", "busy"])
