"""A job whose Session keeps snapshots, for the tests and the benchmarks of what a fault costs."""

from contextlib import suppress
from functools import partial
from pathlib import Path

from tests.support import until
from tests.support.manifests import job
from tests.support.supervised import python_role, supervised

TRAINEE = Path(__file__).with_name("reference_job.py")


def snapshots_held_by(*pids):
    """Return the sizes of the snapshot files that these processes have open, by inode."""
    found = {}
    for link in (each for pid in pids for each in _open_files(pid)):
        with suppress(OSError):
            if "memfd:torchrelay-snapshot" in str(link.readlink()):
                found[link.stat().st_ino] = link.stat().st_size
    return found


def _open_files(pid):
    with suppress(OSError):
        return list(Path(f"/proc/{pid}/fd").iterdir())
    return []


class ReferenceTraining:
    """reference_job.py on two ranks, and what they have noted."""

    def __init__(self, backend, *flags, name="train", spares=0, retries=999, first_pod=None, **container):
        """`first_pod` has the fields of the pod that begins as rank 0."""
        self.backend, self.name, self.folder = backend, name, backend.folder / name
        self.folder.mkdir()
        role = partial(python_role, backend, TRAINEE, str(self.folder), *flags, **container)
        roles = {"master": role(pod=first_pod), "worker": role(replicas=1 + spares)}
        backend.apply(job(name, **roles, annotations=supervised(spares=str(spares)), backoffLimit=retries))

    def notes(self, file, attempt=None):
        """Return each note's rank and fields."""
        notes = (line.split() for line in self.backend.lines(f"{self.name}/{file}"))
        return [(int(rank), *fields) for number, rank, *fields in notes if attempt in (None, int(number))]

    def pids(self, attempt):
        """Return the ranks' processes in a local job."""
        return [int(pid) for _, pid, _ in sorted(self.notes("ranks", attempt))]

    def steps(self, attempt=None):
        return [int(each[1]) for each in self.notes("steps", attempt)]

    def until_steps(self, attempt, count):
        until(lambda: len(self.steps(attempt)) >= 2 * count, f"{count} steps of attempt {attempt}", 200)

    def lost_by(self, attempt):
        return max(self.steps(attempt)) - int(self.notes("ranks", attempt + 1)[0][2])

    def request_fault(self, rank, moment):
        (self.folder / "draft").write_text(moment)
        (self.folder / "draft").rename(self.folder / f"fault-{rank}")

    def finish(self, step=None):
        if step:
            (self.folder / "draft").write_text(str(step))
            (self.folder / "draft").rename(self.folder / "until")
        self.backend.cli("wait", self.name)
        return sorted(self.notes("weights"))
