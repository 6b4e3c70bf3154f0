"""When an agent reports a peer's node as out of reach."""

import itertools
import queue

import pytest

from torchrelay.agent import peers


def test_a_closed_port_on_a_live_host_is_reachable():
    assert peers.is_reachable("127.0.0.1")


@pytest.mark.parametrize(
    ("probes", "answers", "changes"),
    [
        pytest.param("+--+", "0123", [["node"], []], id="lost, and back"),
        pytest.param("+-+-+", "01234", [], id="single probes are dropped"),
        pytest.param("-----", "01234", [], id="a network that never passes probes"),
        pytest.param("+----", "00000", [], id="the agent itself is cut off"),
    ],
)
def test_a_node_is_unreachable_after_failures_while_the_coordinator_answers(
    monkeypatch, probes, answers, changes
):
    results, times, seen, ended = iter(probes), itertools.chain(answers, "9"), [], queue.Queue()

    def probe(_):
        if (result := next(results, None)) is None:
            ended.put(list(seen))
            monitor.watch({})
        return result != "-"

    monkeypatch.setattr(peers, "is_reachable", probe)
    monkeypatch.setattr(peers, "_PROBE_SECONDS", 0)
    monitor = peers.PeerMonitor(lambda: int(next(times)), lambda: seen.append(monitor.unreachable))
    monitor.watch({"node": "address"})
    assert ended.get(timeout=60) == changes
