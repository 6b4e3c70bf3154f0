"""How long the dashboard takes to show 5,000 jobs, 512 ranks and the end of a 100 MB log, in Chromium.

The log is a real job's. The other jobs are stored with the status of a training, and nothing runs them.
Run it with `make bench`. The cluster needs root; `python -m benchmarks.ui local` leaves it out.
"""

import os
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path
from unittest import mock

import psutil

from benchmarks.backends import local_backend
from tests.cli.history.browser import chromium
from tests.lab import Cluster
from tests.support import CHECKOUT, manifests
from tests.support.backends import ClusterFixture, OperatorProcess, run_cli
from tests.support.supervised import python_role, supervised
from tests.ui.driver import serving
from tests.ui.stored import StoredJobs, status_of
from torchrelay.model.status import SUCCEEDED

JOBS, PODS, LOG_BYTES, ROUNDS = 5000, 64, 100 * 10**6, 5
IDLE_SECONDS = 10
CHATTY = f"""
for step in range({LOG_BYTES} // 100):
    print(f"step {{step:07}} ".ljust(99, "."))
print("the last line")
"""
PAINTED = "() => new Promise(done => requestAnimationFrame(() => setTimeout(done)))"


def write_log(backend):
    (backend.folder / "chatty.py").write_text(CHATTY)
    role = python_role(backend, backend.folder / "chatty.py")
    backend.apply(manifests.job("chatty", worker=role, annotations=supervised()))
    job = backend.client.wait("chatty")
    assert job.succeeded, job.message


@contextmanager
def on_this_machine():
    with local_backend() as backend:
        write_log(backend)
        yield backend


@contextmanager
def on_a_cluster():
    with (
        Cluster.start(nodes=1, mounts=[CHECKOUT]) as lab,
        lab.network(),
        tempfile.TemporaryDirectory() as folder,
        mock.patch.dict(os.environ, NO_PROXY="*"),
    ):
        run_cli("install", "--crds-only", "--config", lab.kubeconfig)
        backend = ClusterFixture(lab, Path(folder), exclusive=True)
        os.environ["KUBECONFIG"] = str(backend.write_kubeconfig(Path(folder, "kubeconfig")))
        with OperatorProcess(Path(folder, "operator.log"), "--loglevel=error"):
            write_log(backend)
        yield backend


def fill(stored):
    statuses = [status_of(1, state=SUCCEEDED, seed=seed) for seed in range(50)]
    with ThreadPoolExecutor(8) as pool:
        list(
            pool.map(lambda number: stored.add(f"sweep-{number}", 1, statuses[number % 50]), range(JOBS - 2))
        )
    stored.add("large", PODS, status_of(PODS, slow_rank=300))


def seconds_to_show(browser, url, selector):
    """From the request to the painted page, in a new tab with nothing cached."""
    with browser.new_page(viewport={"width": 1280, "height": 900}) as page:
        start = time.perf_counter()
        page.goto(url, wait_until="commit")
        page.wait_for_function("selector => document.querySelector(selector)", arg=selector, timeout=120_000)
        page.wait_for_load_state()
        page.evaluate(PAINTED)
        return time.perf_counter() - start


def measure(backend):
    job = f"jobs/{backend.namespace}"
    full_list = "#jobs tbody tr:nth-child(50)"
    views = {
        "a page with nothing to show": (f"{job}/missing", "#message h1"),
        f"{JOBS:,} jobs": ("", full_list),
        "  searched": ("?q=sweep-12", full_list),
        "  sorted by wasted GPU hours": ("?sort=-wasted", full_list),
        "  their nodes' faults": ("nodes", "#faults tbody tr"),
        f"{PODS * 8} ranks": (f"{job}/large/ranks", f"[data-phase=waiting] i:nth-child({PODS * 8})"),
        "  their overview": (f"{job}/large", "figure canvas"),
        f"the end of a {LOG_BYTES // 10**6} MB log": (f"{job}/chatty/logs", "#lines p:nth-child(200)"),
    }
    with chromium() as browser:
        seconds_to_show(browser, "data:text/html,<p>", "p")
        start = time.perf_counter()
        with serving("--loglevel=error") as server:
            seconds_to_show(browser, server.url, full_list)
            print(f"  {'from starting the command to the list':<38}{time.perf_counter() - start:6.2f} s")
            for label, (path, selector) in views.items():
                first, *rest = (
                    seconds_to_show(browser, server.url + path, selector) for _ in range(1 + ROUNDS)
                )
                print(
                    f"  {label:<38}{first:6.2f} s at first, then a median of {statistics.median(rest):.2f} s"
                )
            process = psutil.Process(server.process.pid)
            with browser.new_page() as page:
                page.goto(server.url)
                load = process.cpu_percent(IDLE_SECONDS)
            print(f"  with the list open: {load:.0f}% of a core, and {process.memory_info().rss >> 20} MiB")


def main():
    places = {"local": on_this_machine, "cluster": on_a_cluster}
    for name in sys.argv[1:] or places:
        with places[name]() as backend, closing(StoredJobs(backend)) as stored:
            fill(stored)
            print(f"{name}:")
            measure(backend)


if __name__ == "__main__":
    main()
