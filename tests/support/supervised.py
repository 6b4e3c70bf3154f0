"""Supervised jobs that train for real, and the faults that tests do to them."""

import os
from pathlib import Path

import psutil

from tests.support import manifests, until

TRAINEE = Path(__file__).with_name("trainee.py")
SAVED_STEP = 10


def python_role(backend, script, *arguments, replicas=None, python="python", pod=None, **container):
    """A role that runs a script in the backend's folder."""
    volume = {"name": "shared", "hostPath": {"path": str(backend.folder)}}
    return manifests.role(
        [python, str(script), *arguments],
        replicas,
        pod={"volumes": [volume], **(pod or {})},
        volumeMounts=[{"name": "shared", "mountPath": str(backend.folder)}],
        workingDir=str(backend.folder),
        **container,
    )


def supervised(**flags):
    options = {f"torchrelay/{flag.replace('_', '-')}": value for flag, value in flags.items()}
    return {"torchrelay/supervise": "true", **options}


class Training:
    """trainee.py in two pods, past its checkpoint. The victim is rank 0, or else the last rank."""

    def __init__(
        self, backend, *, first=False, ranks_per_pod=1, retry=None, victims=None, others=None, **flags
    ):
        self.backend = backend
        self.ranks = range(2 * ranks_per_pod)
        self.victim = self.ranks[0 if first else -1]
        self.victim_pod, self.other_pod = ("train-master-0", "train-worker-0")[:: 1 if first else -1]
        roles = [
            python_role(backend, TRAINEE, **(victims or {})),
            python_role(backend, TRAINEE, **(others or {})),
        ]
        master, worker = roles[:: 1 if first else -1]
        backend.apply(
            manifests.job(
                master=master,
                worker=worker,
                annotations=supervised(**flags),
                nprocPerNode=str(ranks_per_pod),
                backoffLimit=retry,
            )
        )
        self.until_training(1)
        self.pods = {each.name: each for each in backend.job().instances}

    @property
    def state(self):
        return self.backend.job().supervision

    def journal(self, attempt, word):
        """What each rank noted, by rank."""
        entries = (line.split() for line in self.backend.lines("journal"))
        return {
            int(rank): rest for number, rank, said, *rest in entries if (int(number), said) == (attempt, word)
        }

    def until_training(self, attempt):
        until(lambda: len(self.journal(attempt, "trains")) == len(self.ranks), f"attempt {attempt}", 200)

    def inflict(self, fault):
        draft = self.backend.folder / "fault"
        draft.write_text(fault)
        draft.rename(self.backend.folder / f"fault-{self.victim}")

    def signal_victim(self, number, attempt=1):
        inside = self.journal(attempt, "from")[self.victim][-1]
        os.kill(next(pid for pid in self.victims_pids() if innermost_pid(pid) == inside), number)

    def victims_pids(self):
        """The agent first."""
        uid = self.pods[self.victim_pod].pod.metadata.uid
        if hasattr(self.backend, "lab"):
            return self.backend.lab.pids_of(uid)
        ours = (
            each for each in psutil.process_iter(["cmdline"]) if "supervise" in (each.info["cmdline"] or ())
        )
        agent = next(
            each for each in ours if str(self.backend.folder) in each.cwd() and uid in each.environ().values()
        )
        return [each.pid for each in (agent, *agent.children(recursive=True))]

    def assert_recovers(self, kind, *, retries_used, replaced=False):
        """One restart, from the checkpoint, with the victim blamed and every healthy pod kept."""
        self.until_training(2)
        self.backend.open_gate("finish")
        job = self.backend.client.wait("train", timeout=120)
        assert job.succeeded, job.message
        assert [entry[0] for entry in self.journal(2, "from").values()] == [str(SAVED_STEP)] * len(self.ranks)
        assert sorted(self.journal(2, "finished")) == list(self.ranks)

        state, cause = job.supervision, job.supervision.last_cause
        assert (cause.kind, cause.pod, cause.node) == (kind, self.victim_pod, self.pods[self.victim_pod].node)
        assert (state.attempt.number, state.retries_used, state.attempt.cold_reason) == (2, retries_used, "")
        kept = {
            name for name, each in self.pods.items() if each.pod.metadata.uid[:8] in state.attempt.members
        }
        assert kept == ({self.other_pod} if replaced else set(self.pods))
        return cause


def innermost_pid(pid):
    try:
        return Path(f"/proc/{pid}/status").read_text().partition("NSpid:")[2].splitlines()[0].split()[-1]
    except OSError:
        return None
