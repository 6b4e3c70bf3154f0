"""How soon a failure reaches all agents, what their reports cost, and how soon a standby leads. Needs root.

    python -m benchmarks.agents [AGENTS]

The operator, the API server and TLS are real. The agents are simulated here, and so is their pods' status.
"""

import base64
import heapq
import random
import resource
import selectors
import signal
import socket
import ssl
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial

import msgspec
import psutil

from benchmarks.control_plane import control_plane
from benchmarks.steps import show
from tests.lab import GATEWAY
from tests.support import manifests, until
from tests.support.backends import api_path
from tests.support.replicas import Replica
from tests.support.supervised import supervised
from torchrelay.kube import Api, find_config
from torchrelay.kube.resources import MERGE_PATCH, PODS
from torchrelay.protocol.messages import (
    VERSION,
    GpuUse,
    Hello,
    Order,
    Progress,
    RankExit,
    RankProgress,
    Report,
    Series,
    StepProfile,
    encode,
)
from torchrelay.protocol.series import format_points

FAILURES = 7
CALM_SECONDS = 2
IDLE_SECONDS = 20
RANKS, SMALL_JOB = 8, 4
LOGGED = [
    Series(f"metric {name}", format_points([(step, 1 / 3) for step in range(128)])) for name in range(4)
]

_ORDER = msgspec.json.Decoder(Order)
_TLS = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
_TLS.check_hostname, _TLS.verify_mode = False, ssl.CERT_NONE


class Agent:
    """Its ranks start and stop in no time, and take a step between any two reports, with all figures."""

    def __init__(self, hello, pod):
        self.hello, self.pod, self.socket = hello, pod, None
        self.attempt, self.rank, self.step = 0, 0, 0
        self.running, self.endings = False, []
        self.assigned_at = self.stopped_at = time.monotonic()

    def connect(self, port):
        """False if it is turned away, as it is until the operator has seen its pod."""
        self.socket = _TLS.wrap_socket(socket.create_connection((GATEWAY, port)))
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        try:
            self.socket.sendall(self.hello)
            self.report()
            self.obey()
        except OSError:
            self.socket.close()
            return False
        return True

    def report(self):
        self.step += self.running
        elapsed = time.monotonic() - self.assigned_at
        ranks, compute = range(self.rank, self.rank + RANKS), round(random.uniform(0.5, 0.51), 5)
        report = Report(
            ready=True,
            ranks=RANKS,
            port=29500,
            attempt=self.attempt,
            running=self.running,
            stopped=bool(self.attempt and not (self.running or self.endings)),
            endings=self.endings,
            progress=Progress(
                elapsed,
                stepped_at=elapsed,
                has_stepped=True,
                step=self.step,
                first_step=0,
                steps_per_second=1,
                ranks=[RankProgress(rank, self.step, self.step) for rank in ranks],
                profiles=[
                    StepProfile(rank, 320, 0.00123, compute, 0.01234, 0.00012, 0.00034, 0.001, 0.01233)
                    for rank in ranks
                ],
                gpus=[GpuUse(rank, rank % RANKS, 71234, 81559, 97) for rank in ranks],
                series=[] if self.rank else LOGGED,
            ),
        )
        self.socket.sendall(msgspec.json.encode(report) + b"\n")

    def crash(self):
        self.running, self.endings = False, [RankExit(self.rank, signal="SIGKILL")]
        self.report()

    def obey(self):
        data = self.socket.recv(65536)
        if not data:
            raise ConnectionError("the operator closed an agent's connection")
        for order in map(_ORDER.decode, data.splitlines()):
            if order.assignment and order.attempt > self.attempt:
                self.attempt, self.rank = order.attempt, order.assignment.first_rank
                self.running, self.endings, self.assigned_at = True, [], time.monotonic()
                self.report()
            elif self.running and order.attempt == self.attempt and not order.assignment:
                self.running, self.stopped_at = False, time.monotonic()
                self.report()


class Fleet:
    """All agents on one thread, each with a heartbeat a second."""

    def __init__(self, agents):
        self.agents = agents
        self._selector = selectors.DefaultSelector()
        self._beats = []

    def connect(self, ports):
        """Agents that are connected already move. They take the ports in turn, as a Service has them do."""
        for index, agent in enumerate(self.agents):
            if former := agent.socket:
                self._selector.unregister(former)
                former.close()
            else:
                heapq.heappush(self._beats, (time.monotonic() + random.random(), index))
            until(partial(agent.connect, ports[index % len(ports)]), "an agent to be let in")
            self._selector.register(agent.socket, selectors.EVENT_READ, agent)
            self._turn(0)

    def run_for(self, seconds):
        end = time.monotonic() + seconds
        while time.monotonic() < end:
            self._turn(0.01)

    def run_until_assigned(self, attempt):
        deadline = time.monotonic() + 120
        for agent in self.agents:
            while agent.attempt < attempt:
                assert time.monotonic() < deadline, f"attempt {attempt} never reached all agents"
                self._turn(0.01)

    def close(self):
        for agent in self.agents:
            if agent.socket:
                agent.socket.close()
        self._selector.close()

    def _turn(self, patience):
        for key, _ in self._selector.select(patience):
            key.data.obey()
        while self._beats[0][0] <= (now := time.monotonic()):
            _, index = heapq.heapreplace(self._beats, (now + 1, self._beats[0][1]))
            self.agents[index].report()


def create_jobs(plane, namespace, jobs, size):
    """Gives an agent for each of their pods."""
    workers = manifests.role(["python", "train.py"], size, pod={"schedulerName": "nobody"})
    for number in range(jobs):
        manifest = manifests.job(
            name=f"job{number}", worker=workers, annotations=supervised(), backoffLimit=99
        )
        plane.lab.request("POST", api_path("pytorchjobs", namespace), manifest)
    plane.wait_for(namespace, pods=jobs * size)
    pods, secrets = (
        plane.lab.request("GET", api_path(kind, namespace))["items"] for kind in ("pods", "secrets")
    )
    tokens = {_owner(each): base64.b64decode(each["data"]["token"]).decode() for each in secrets}
    hellos = (Hello(VERSION, _owner(pod), pod["metadata"]["uid"], tokens[_owner(pod)]) for pod in pods)
    return [Agent(encode(hello), pod["metadata"]["name"]) for hello, pod in zip(hellos, pods, strict=True)]


def _owner(child):
    return child["metadata"]["ownerReferences"][0]["uid"]


def start_pods(fleet, namespace):
    """With their agents connected already, as a pod that runs and is never heard would be replaced."""
    main = {"name": "pytorch", "state": {"running": {}}}
    patch = {"status": {"phase": "Running", "podIP": "127.0.0.1", "containerStatuses": [main]}}
    with closing(Api(find_config())) as api, ThreadPoolExecutor(4) as pool:
        paths = (PODS.path(namespace, each.pod, "status") for each in fleet.agents)
        patches = [
            pool.submit(api.request, "PATCH", each, body=patch, content_type=MERGE_PATCH) for each in paths
        ]
        for each in patches:
            while not each.done():
                fleet.run_for(0.1)
            each.result()
    fleet.run_until_assigned(1)


def show_largest_status(plane, namespace):
    jobs = plane.lab.request("GET", api_path("pytorchjobs", namespace))["items"]
    assert all(job["status"]["supervision"]["progress"]["ranks"] for job in jobs)
    print(
        f"  the largest status has {max(len(msgspec.json.encode(job['status'])) for job in jobs) >> 10} KiB"
    )


def cpu_seconds(replica):
    return sum(psutil.Process(replica.process.pid).cpu_times()[:2])


def measure_failures(fleet, leader):
    stops, assignments, operators, agents = [], [], [], []
    for _ in range(FAILURES):
        fleet.run_for(CALM_SECONDS)
        victim = random.choice(fleet.agents)
        spent, own, began = cpu_seconds(leader), time.process_time(), time.monotonic()
        victim.crash()
        fleet.run_until_assigned(victim.attempt + 1)
        stops.append(max(each.stopped_at for each in fleet.agents) - began)
        assignments.append(max(each.assigned_at for each in fleet.agents) - began)
        operators.append(cpu_seconds(leader) - spent)
        agents.append(time.process_time() - own)
    floor = show("the simulated agents' own processor time", agents)
    show("the leader's processor time", operators, floor)
    show("until all are told to stop", stops, floor)
    show("until all have a new assignment", assignments, floor)


def measure_calm(fleet, replicas):
    fleet.run_for(CALM_SECONDS)
    before = {name: cpu_seconds(each) for name, each in replicas.items()}
    fleet.run_for(IDLE_SECONDS)
    for name, replica in replicas.items():
        share = (cpu_seconds(replica) - before[name]) / IDLE_SECONDS
        memory = psutil.Process(replica.process.pid).memory_info().rss / 2**20
        print(f"  in between, the {name} uses {share:.1%} of a core and {memory:.0f} MiB", flush=True)


def measure_takeovers(leader, standby):
    print("\nUntil a standby leads:")
    for number in (signal.SIGTERM, signal.SIGKILL, signal.SIGSTOP):
        began = time.monotonic()
        leader.process.send_signal(number)
        until(lambda standby=standby: standby.leads, "the standby to lead")
        print(f"  after {number.name:<38}{time.monotonic() - began:6.2f} s", flush=True)
        leader.kill()
        leader.start()
        leader.until_ready()
        leader, standby = standby, leader


def measure_many_jobs(size):
    print(f"\n{size // SMALL_JOB} jobs of {SMALL_JOB} pods train:")
    with control_plane() as plane, plane.namespace() as namespace:
        flags = [f"--namespace={namespace}", "--key-secret=key", "--loglevel=warn"]
        with Replica(plane.backend.folder / "only.log", *flags) as operator:
            operator.until_ready()
            with closing(Fleet(create_jobs(plane, namespace, size // SMALL_JOB, SMALL_JOB))) as fleet:
                fleet.connect([operator.port])
                start_pods(fleet, namespace)
                fleet.run_for(IDLE_SECONDS)
                measure_calm(fleet, {"operator": operator})
                show_largest_status(plane, namespace)


def main(size):
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    with control_plane() as plane, plane.namespace() as namespace:
        flags = [f"--namespace={namespace}", "--leader-elect", "--key-secret=key", "--loglevel=warn"]
        with Replica(plane.backend.folder / "first.log", *flags) as leader:
            leader.until_ready()
            until(lambda: leader.leads, "the first replica to lead")
            with Replica(plane.backend.folder / "second.log", *flags) as standby:
                standby.until_ready()
                with closing(Fleet(create_jobs(plane, namespace, 1, size))) as fleet:
                    fleet.connect([leader.port])
                    start_pods(fleet, namespace)
                    for label, last in (("all on the leader", leader), ("half through a standby", standby)):
                        print(f"\nOne rank of {size} is killed; the agents are {label}:")
                        fleet.connect([leader.port, last.port])
                        measure_failures(fleet, leader)
                        measure_calm(fleet, {"leader": leader, "standby": standby})
                    show_largest_status(plane, namespace)
                plane.lab.request("DELETE", api_path("pytorchjobs", namespace))
                measure_takeovers(leader, standby)
    measure_many_jobs(size)


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 1000)
