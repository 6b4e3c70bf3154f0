"""A pytest plug-in: how the workers of one run share one cluster, and in which order they take the tests.

PYTEST_DONT_REWRITE: conftest.py imports it before pytest loads it.
"""

import fcntl
import gc
import os
import shutil
import sys
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from tests.lab import Cluster
from tests.support import CHECKOUT


class SharedLab:
    """The cluster of a run. It ends with `owner`, pytest's main process, whichever worker started it.

    With no owner it stays up, and runs that are given its folder share it as workers do.
    """

    def __init__(self, folder, owner):
        self.folder = Path(folder)
        self.owner = owner
        self._turn = None

    def join(self, prepare):
        """The cluster. The first caller starts it and calls `prepare` with it."""
        cluster = Cluster(self.folder / "lab", owner=self.owner and os.pidfd_open(self.owner))
        prepared = self.folder / "prepared"
        with self._locked("start"):
            if not prepared.exists():
                cluster.up(nodes=3, python=sys.executable, mounts=[CHECKOUT])
                prepare(cluster)
                prepared.touch()
        return cluster

    def take_turn(self, *, alone):
        """Whoever waits holds the door, so no stream of sharing tests can starve an exclusive one."""
        if self._turn is None:
            turn = ExitStack()
            with self._locked("door"):
                turn.enter_context(self._locked("use", fcntl.LOCK_EX if alone else fcntl.LOCK_SH))
            self._turn = turn

    def end_turn(self):
        if self._turn is not None:
            self._turn.close()
            self._turn = None

    def remove(self):
        Cluster(self.folder / "lab").down()
        shutil.rmtree(self.folder)

    @contextmanager
    def _locked(self, name, mode=fcntl.LOCK_EX):
        with (self.folder / f"{name}.lock").open("w") as file:
            fcntl.flock(file, mode)
            yield


SHARED_LAB = pytest.StashKey[SharedLab]()


def needs_cluster(item):
    return item.get_closest_marker("cluster") is not None


def is_exclusive(item):
    """The local half of a test that takes `backend` never is."""
    return item is not None and needs_cluster(item) and item.get_closest_marker("exclusive") is not None


def pytest_configure(config):
    if worker := getattr(config, "workerinput", None):
        config.stash[SHARED_LAB] = SharedLab(*worker["lab"])
    elif folder := os.environ.get("LAB_KEEP"):
        Path(folder).mkdir(exist_ok=True)
        config.stash[SHARED_LAB] = SharedLab(folder, None)
    else:
        config.stash[SHARED_LAB] = shared = SharedLab(tempfile.mkdtemp(prefix="lab-"), os.getpid())
        config.add_cleanup(shared.remove)


@pytest.hookimpl(optionalhook=True)
def pytest_configure_node(node):
    shared = node.config.stash[SHARED_LAB]
    node.workerinput["lab"] = (str(shared.folder), shared.owner)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """It makes half a million objects that stay, and searching them for garbage took a fifth of its time."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.hookimpl(tryfirst=True)  # Before `-m` and xdist read the markers.
def pytest_collection_modifyitems(items):
    for item in items:
        backend = getattr(item, "callspec", None) and item.callspec.params.get("backend")
        if "lab" in item.fixturenames or backend == "cluster":
            item.add_marker(pytest.mark.cluster)
        if is_exclusive(item) or item.get_closest_marker("hour"):
            item.add_marker(pytest.mark.xdist_group("exclusive"))
    # One worker takes all the exclusive tests and then the hour, while the others take those that need no
    # cluster. Of the rest the slow ones start first, so that the run does not end with one worker busy.
    items.sort(
        key=lambda item: (
            not is_exclusive(item),
            not item.get_closest_marker("hour"),
            needs_cluster(item),
            not item.get_closest_marker("slow"),
        )
    )


@pytest.hookimpl(wrapper=True, tryfirst=True)  # Around pytest-timeout, whose clock so starts after the wait.
def pytest_runtest_protocol(item, nextitem):
    shared = item.config.stash[SHARED_LAB]
    if needs_cluster(item):
        shared.take_turn(alone=is_exclusive(item))
    try:
        return (yield)
    finally:
        # Between two exclusive tests, each hand-over would idle the workers until the longest test ended.
        if not (is_exclusive(item) and is_exclusive(nextitem)):
            shared.end_turn()
