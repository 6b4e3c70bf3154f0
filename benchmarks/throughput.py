"""How fast the operator makes pods and services, beside bare concurrent POSTs of the same manifests.

Run it with `make bench`, as root. An argument such as 0.2 scales the loads.
"""

import statistics
import sys
import time
from collections import Counter
from contextlib import closing
from typing import NamedTuple

from benchmarks.control_plane import CONCURRENCY, control_plane, job
from tests.support.backends import api_path
from tests.support.supervised import supervised
from torchrelay.dialects import registry
from torchrelay.dialects.kubeflow import JOB_LABEL
from torchrelay.plan import render

ROUNDS = 7
PLAIN_JOBS = 250
SUPERVISED_PODS = 512
SMALL = 4


class Round(NamedTuple):
    bare_rate: float
    rate: float
    writes: float
    cpu_seconds: float
    """Like `writes`, for each object."""


def children_of(manifest):
    stored = registry.to_job(manifest)
    for replica in stored.replicas():
        if not stored.supervised:
            yield render.render_service(stored, replica)
        yield render.render_pod(stored, replica)


def post_bare(plane, jobs):
    """Gives the rate, and how many there were of each kind."""
    with plane.namespace() as namespace:
        plane.post_all(namespace, jobs)  # As owners.
        stored = plane.lab.request("GET", api_path("pytorchjobs", namespace))["items"]
        children = [child for each in stored for child in children_of(each)]
        plane.settle()
        rate = len(children) / plane.post_all(namespace, children)
    return rate, Counter(f"{child['kind'].lower()}s" for child in children)


def one_round(plane, jobs):
    bare_rate, counts = post_bare(plane, jobs)
    with plane.namespace() as namespace, plane.operator(namespace) as operator:
        with operator.frozen():
            plane.post_all(namespace, jobs)
            plane.settle()
            writes, cpu_seconds = plane.writes(), operator.cpu_seconds()
            began = time.monotonic()
        plane.wait_for(namespace, **counts)
        seconds, total = time.monotonic() - began, counts.total()
        plane.settle()  # The last events count as writes too.
        writes, cpu_seconds = plane.writes() - writes, operator.cpu_seconds() - cpu_seconds
    return Round(bare_rate, total / seconds, writes / total, cpu_seconds / total)


def small_job_meanwhile(plane, jobs):
    """The seconds from its submission until it has its pods, and how many pods the others had by then."""
    with plane.namespace() as namespace, plane.operator(namespace) as operator:
        with operator.frozen():
            plane.post_all(namespace, jobs)
        plane.wait_for(namespace, pods=1)
        watch = {"watch": "true", "labelSelector": f"{JOB_LABEL}=small", "timeoutSeconds": "600"}
        with closing(plane.api.stream(api_path("pods", namespace), params=watch)) as chunks:
            began, seen = time.monotonic(), 0
            plane.api.request("POST", api_path("pytorchjobs", namespace), body=job("small", SMALL))
            while seen < SMALL:
                seen += next(chunks).count(b"\n")
        return time.monotonic() - began, plane.count("pods", namespace) - SMALL


def compare(plane, label, jobs):
    print(f"\n{label}, medians of {ROUNDS} rounds:", flush=True)
    rounds = [one_round(plane, jobs) for _ in range(ROUNDS)]
    median = Round(*map(statistics.median, zip(*rounds, strict=True)))
    ratios = sorted(each.rate / each.bare_rate for each in rounds)
    spread = f"{statistics.median(ratios):.2f} x ({ratios[0]:.2f} to {ratios[-1]:.2f})"
    show(f"bare POSTs, {CONCURRENCY} at a time", f"{median.bare_rate:6.0f} objects/s")
    show("the operator", f"{median.rate:6.0f} objects/s  {spread}")
    show("for each object", f"{median.writes:6.2f} writes, {median.cpu_seconds * 1000:.2f} ms of its CPU")
    seconds, others = max(small_job_meanwhile(plane, jobs) for _ in range(3))
    show(f"a job of {SMALL} pods meanwhile", f"{seconds:6.2f} s at worst; by then the rest had {others} pods")


def show(label, figures):
    print(f"  {label:<32}{figures}", flush=True)


def main(scale):
    count, pods = round(PLAIN_JOBS * scale), round(SUPERVISED_PODS * scale)
    with control_plane() as plane:
        compare(plane, f"{count} plain jobs of 4 pods", [job(f"job{number}", 4) for number in range(count)])
        compare(plane, f"One supervised job of {pods} pods", [job("large", pods, annotations=supervised())])


if __name__ == "__main__":
    main(float(sys.argv[1]) if sys.argv[1:] else 1)
