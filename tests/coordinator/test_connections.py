"""The coordinator on a real TLS socket, with honest agents and with connections that are not."""

import asyncio
import dataclasses
import json
import socket
import ssl
from collections import Counter
from contextlib import asynccontextmanager, suppress
from datetime import datetime, timedelta, timezone

import pytest

from tests.kube.servers import PATIENCE
from torchrelay.coordinator import Coordinator, new_credential
from torchrelay.coordinator.relay import Relay
from torchrelay.coordinator.server import STANDBY
from torchrelay.kube import static_config
from torchrelay.model.errors import TorchrelayError
from torchrelay.operator.coordinator_endpoint import bind_address, key_in_file, listen
from torchrelay.protocol.messages import (
    VERSION,
    Assignment,
    Hello,
    Order,
    Progress,
    RankExit,
    Report,
    decode_order,
    encode,
)

CRASHED = Report(ready=True, attempt=1, endings=[RankExit(0, signal="SIGKILL")])


def listener(key_file):
    return listen(static_config("https://127.0.0.1:1"), ("127.0.0.1", 0), key_in_file(key_file))


class Scene:
    """Jobs `a` and `b`, each with the pods `<job>0` and `<job>1`."""

    def __init__(self, key_file):
        self.listener = listener(key_file)
        self.leads = True
        self.coordinator = Coordinator(
            self.listener.socket,
            self.listener.tls,
            may_send_orders=lambda: self.leads,
            standby_token=self.listener.standby_token,
        )
        self.port = self.listener.address.port
        """Where agents connect."""
        self.changes, self.tokens, self.writers = Counter(), {}, []
        for job in "ab":
            credential, files = new_credential()
            self.tokens[job] = files["token"].decode()
            self.coordinator.admit(
                job, credential, {f"{job}0", f"{job}1"}, lambda job=job: self.changes.update(job)
            )

    def hello(self, job="a", pod="a0", token=None, version=VERSION):
        return encode(Hello(version, job, pod, self.tokens[job] if token is None else token))

    async def connect(self, data=b"", *, tls=True):
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        reader, writer = await asyncio.open_connection("127.0.0.1", self.port, ssl=context if tls else None)
        self.writers.append(writer)
        writer.write(data)
        return reader, writer

    async def agent(self, job="a", pod="a0"):
        reader, writer = await self.connect(self.hello(job, pod))

        async def say(report):
            writer.write(encode(report))
            return decode_order(await reader.readline())

        await say(Report(ready=True))
        return say, reader


@pytest.fixture
def play(tmp_path):
    def play(story):
        async def main():
            scene = Scene(tmp_path / "key.pem")
            serving = asyncio.create_task(scene.coordinator.run())
            try:
                await asyncio.wait_for(story(scene), 100)
                assert not serving.done()
            finally:
                serving.cancel()
                for writer in scene.writers:
                    writer.transport.abort()
                scene.listener.socket.close()

        asyncio.run(main())

    return play


async def until_closed(reader):
    with suppress(OSError):
        await reader.read()


def test_news_wakes_the_planner_and_a_heartbeat_does_not(play):
    async def story(scene):
        say, reader = await scene.agent()
        await say(Report(ready=True, progress=Progress(elapsed=5, step=9)))
        assert (scene.changes, scene.coordinator.contacts("a")["a0"].report.progress.step) == ({"a": 1}, 9)
        scene.coordinator.set_orders("a", {"a0": Order(3)})
        assert decode_order(await reader.readline()) == Order(3)
        assert await say(CRASHED) == Order(3)
        assert scene.changes == {"a": 2}

    play(story)


def report_with(**fields):
    return json.dumps(dataclasses.asdict(CRASHED) | fields).encode() + b"\n"


INTRUSIONS = {
    "no token": lambda scene: scene.hello(token="") + encode(CRASHED),
    "a wrong token": lambda scene: scene.hello(token="é" * 64) + encode(CRASHED),
    "another job's token": lambda scene: scene.hello(token=scene.tokens["b"]) + encode(CRASHED),
    "another job's pod": lambda scene: scene.hello("b", "a0") + encode(CRASHED),
    "an unknown job": lambda scene: scene.hello("c", token="x") + encode(CRASHED),
    "a newer version": lambda scene: scene.hello(version=VERSION + 1) + encode(CRASHED),
    "a standby without the key": lambda scene: scene.hello(STANDBY, token="x") + b"\n",
    "no hello": lambda _: encode(CRASHED),
    "garbage": lambda _: bytes(range(256)) * 8,
    "an endless hello": lambda _: b"{" * 2_000_000,
    "garbage after a good hello": lambda scene: scene.hello() + b"\xff\x00[\n",
    "deep nesting": lambda scene: scene.hello() + b'{"x":' + b"[" * 100_000 + b"\n",
    "too long a report": lambda scene: scene.hello() + report_with(cold_reason="x" * 1_000_000),
    "a wrong type": lambda scene: scene.hello() + report_with(ranks="2"),
    "a billion ranks": lambda scene: scene.hello() + report_with(ranks=10**9),
    "a time past the calendar": lambda scene: scene.hello() + report_with(progress={"elapsed": 1e300}),
}


@pytest.mark.parametrize("intrusion", INTRUSIONS.values(), ids=INTRUSIONS)
def test_an_intruder_is_shut_out_and_changes_nothing(play, intrusion, caplog):
    async def story(scene):
        say, _ = await scene.agent()
        before = scene.coordinator.contacts("a"), dict(scene.changes)
        for tls in (True, False):
            reader, _ = await scene.connect(intrusion(scene), tls=tls)
            await until_closed(reader)
        assert (scene.coordinator.contacts("a"), scene.changes) == before
        assert scene.coordinator.contacts("b") == {}
        assert await say(Report(ready=True)) == Order()

    play(story)
    assert not [record for record in caplog.records if record.levelname == "ERROR"]


def test_silent_connections_and_a_flood_stall_no_one(play):
    async def story(scene):
        idlers = [await scene.connect(tls=False) for _ in range(400)]
        await until_closed(idlers[0][0])
        await scene.connect(scene.hello("b", "b0") + encode(Report()) * 50_000)
        say, _ = await scene.agent()
        for _ in range(20):
            await say(CRASHED)
        assert scene.coordinator.contacts("a")["a0"].report == CRASHED

    play(story)


def test_a_job_holds_no_more_connections_than_its_pods_account_for(play):
    async def story(scene):
        say, _ = await scene.agent()
        readers = [(await scene.connect(scene.hello(pod=pod)))[0] for pod in ("a0", "a0", "made-up")]
        for reader in (readers[0], readers[2]):
            await asyncio.wait_for(until_closed(reader), PATIENCE)
        assert await say(CRASHED) == Order()
        scene.coordinator.forget("a")
        await asyncio.wait_for(until_closed(readers[1]), PATIENCE)

    play(story)


def test_a_newer_agents_fields_are_ignored_and_an_older_ones_have_defaults(play):
    async def story(scene):
        reader, _ = await scene.connect(scene.hello() + b'{"ready": true, "colour": "red"}\n')
        await reader.readline()
        assert scene.coordinator.contacts("a")["a0"].report == Report(ready=True)

    play(story)


def test_an_agent_that_does_not_read_is_cut_off(play):
    async def story(scene):
        await scene.agent()
        scene.writers[0].transport.pause_reading()
        for attempt in range(1, 1000):
            assignment = Assignment(0, 1, 0, 1, "", 0, reason="x" * 50_000)
            scene.coordinator.set_orders("a", {"a0": Order(attempt, assignment)})
        assert not scene.coordinator.contacts("a")["a0"].connected

    play(story)


def test_a_replica_that_no_longer_leads_gives_no_order(play):
    async def story(scene):
        (_, directed), (_, answered) = await scene.agent("a", "a0"), await scene.agent("a", "a1")
        scene.leads = False
        scene.coordinator.set_orders("a", {"a0": Order(3)})
        scene.writers[1].write(encode(Report()))
        assert await directed.read() == await answered.read() == b""

    play(story)


@asynccontextmanager
async def through_a_standby(scene):
    with socket.create_server(("127.0.0.1", 0)) as listening:
        relay = Relay(listening, scene.listener.address.fingerprint, scene.listener.standby_token)
        relay.follow(("127.0.0.1", scene.port))
        running, scene.port = asyncio.create_task(relay.run()), listening.getsockname()[1]
        try:
            yield relay
        finally:
            running.cancel()
            await asyncio.wait([running])


def test_a_standby_forwards_agents_until_the_leader_changes(play):
    async def story(scene):
        async with through_a_standby(scene) as relay:
            say, reader = await scene.agent()
            scene.coordinator.set_orders("a", {"a0": Order(3)})
            assert decode_order(await reader.readline()) == Order(3)
            large = Report(cold_reason="x" * 200_000)
            assert await say(large) == Order(3)
            assert scene.coordinator.contacts("a")["a0"].report == large
            relay.follow(None)
            await until_closed(reader)
            with pytest.raises(ConnectionError):
                await scene.connect()

    play(story)


def test_after_a_standby_falls_silent_no_silence_counts_until_every_pod_is_heard_again(play):
    async def story(scene):
        def silence_counts(job):
            before = datetime.now(timezone.utc)
            return scene.coordinator.listening_since(job) < before

        says = [(await scene.agent("a", pod))[0] for pod in ("a0", "a1")]
        frozen, _ = await scene.connect(scene.hello(STANDBY, token=scene.listener.standby_token))
        await until_closed(frozen)
        for say in says:
            assert not silence_counts("a")
            await say(Report())
        assert (silence_counts("a"), silence_counts("b")) == (True, False)

    play(story)


def test_the_key_is_private_and_outlasts_the_process(tmp_path):
    key_file, fingerprints = tmp_path / "home/key.pem", set()
    for _ in range(2):
        made = listener(key_file)
        made.socket.close()
        fingerprints.add(made.address.fingerprint)
    assert (len(fingerprints), key_file.stat().st_mode & 0o077) == (1, 0)
    key_file.write_text("not a key")
    with pytest.raises(TorchrelayError, match="remove it to get a new one"):
        listener(key_file)


def test_a_port_that_is_taken_is_named(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(TorchrelayError, match="--advertise"):
        listen(static_config("https://127.0.0.1:1"), taken.getsockname(), key_in_file(tmp_path / "key.pem"))


def test_a_host_that_cannot_be_a_name_is_named():
    with pytest.raises(TorchrelayError, match="give --metrics-bind-address another"):
        bind_address("--metrics-bind-address", ("é..x", 8080))


@pytest.mark.parametrize(
    ("nodes", "heard", "is_cut_off"),
    [("xxyy", [], True), ("xxxx", [], False), ("xxyy", ["a0"], False), ("wxyz", ["a0"], True)],
    ids=["two nodes", "a single node", "one of two", "three of four"],
)
def test_it_is_cut_off_when_most_nodes_of_all_jobs_are_silent(play, monkeypatch, nodes, heard, is_cut_off):
    async def story(scene):
        scene.coordinator.set_nodes("a", {"a0": nodes[0], "a1": nodes[1]})
        scene.coordinator.set_nodes("b", {"b0": nodes[2], "b1": nodes[3]})
        later = datetime.now(timezone.utc) + timedelta(seconds=15)
        monkeypatch.setattr("torchrelay.coordinator.server._now", lambda: later)
        for pod in heard:
            await scene.agent("a", pod)
        assert scene.coordinator.is_cut_off() == is_cut_off

    play(story)


def test_an_order_that_carries_the_largest_status_arrives_whole(play):
    async def story(scene):
        _, reader = await scene.agent()
        orders = [Order(number, status="x" * 130_000) for number in (1, 2, 3)]
        for order in orders:
            scene.coordinator.set_orders("a", {"a0": order})
        lines = await reader.readexactly(sum(len(encode(each)) for each in orders) - 10_000)
        assert [decode_order(line) for line in lines.split(b"\n")[:2]] == orders[:2]

    play(story)
