"""Whatever befalls the operator, no job is lost, no pod is doubled and no healthy training is restarted."""

import signal
import time

import pytest

from tests.support import until
from tests.support.manifests import job, role
from tests.support.pod_history import PodHistory
from tests.support.replicas import Replicas
from tests.support.supervised import Training, supervised

pytestmark = pytest.mark.slow

LOST_AFTER = 3
"""Shorter than one try at a frozen replica."""


@pytest.fixture
def replicas(idle_cluster, tmp_path):
    with Replicas(idle_cluster, tmp_path) as replicas:
        yield replicas


def start_pair_of_ranks(cluster):
    script = (
        'echo "$TORCHELASTIC_RESTART_COUNT" >> starts; gate "end$TORCHELASTIC_RESTART_COUNT"; test -e fine'
    )
    cluster.apply(job(worker=cluster.role(script, 2), annotations=supervised(lost_after=f"{LOST_AFTER}s")))
    until(lambda: cluster.lines("starts") == ["0", "0"], "both ranks to start")


def assert_ends_untouched(cluster):
    cluster.open_gate("fine")
    cluster.open_gate("end0")
    cluster.cli("wait", "train")
    assert cluster.lines("starts") == ["0", "0"]
    assert cluster.job().supervision.last_cause is None


def run_another(cluster, name):
    cluster.apply(job(name, master=role()))
    cluster.until_state("Succeeded", name)


def test_a_frozen_leader_is_replaced_and_one_that_stops_hands_over(idle_cluster, replicas):
    cluster, history = idle_cluster, PodHistory(idle_cluster)
    first, second = replicas.pair()
    start_pair_of_ranks(cluster)
    assert (second.leads, second.writes()) == (False, [])

    replicas.route_to(first, second)
    with first.frozen():
        written = first.writes()
        assert written
        cluster.apply(job("meanwhile", master=role()))
        cluster.until_state("Succeeded", "meanwhile")
        assert second.leads
    until(lambda: first.entries("standing by"), "the thawed leader to learn of the new one")
    assert (first.leads, first.probe("/readyz"), first.writes()) == (False, 200, written)

    second.process.send_signal(signal.SIGTERM)
    assert second.process.wait() == 0
    assert second.entries("lease released")
    assert_ends_untouched(cluster)
    assert first.leads
    assert history.created() == {"train-worker-0": 1, "train-worker-1": 1, "meanwhile-master-0": 1}


@pytest.mark.soak
def test_real_training_through_a_killed_leader_and_an_upgrade(idle_cluster, replicas):
    cluster, history = idle_cluster, PodHistory(idle_cluster)
    first, second = replicas.pair()
    training = Training(cluster)
    replicas.route_to(first, second)
    first.kill()
    run_another(cluster, "meanwhile")

    third = replicas.add()
    replicas.route_to(second, third)
    second.process.send_signal(signal.SIGTERM)
    until(lambda: third.metric("torchrelay_job_idle_seconds") is not None, "agents to reach the third")
    assert training.state.attempt.number == 1

    training.signal_victim(signal.SIGKILL)
    training.assert_recovers("Signal", retries_used=1)
    assert history.created() == {"train-master-0": 1, "train-worker-0": 1, "meanwhile-master-0": 1}


@pytest.mark.soak
def test_agents_behind_a_frozen_standby_are_not_taken_for_lost(idle_cluster, replicas):
    leader, standby = replicas.pair()
    start_pair_of_ranks(idle_cluster)
    with standby.frozen():
        time.sleep(4 * LOST_AFTER)  # The length of the fault: until its probe fails, it stays in the Service.
        replicas.route_to(leader)
        assert_ends_untouched(idle_cluster)


@pytest.mark.soak
def test_a_rotated_token(idle_cluster, tmp_path):
    cluster, history, token = idle_cluster, PodHistory(idle_cluster), tmp_path / "token"
    account = f"--serviceaccount={cluster.namespace}:default"
    cluster.kubectl("create", "rolebinding", "all", "--clusterrole=cluster-admin", account)

    def issue(anchor):
        """A token that is void once the Secret `anchor` is gone."""
        cluster.kubectl("create", "secret", "generic", anchor)
        binding = ("--bound-object-kind=Secret", f"--bound-object-name={anchor}")
        (tmp_path / "draft").write_text(
            text := cluster.kubectl("create", "token", "default", *binding).strip()
        )
        (tmp_path / "draft").replace(token)
        return cluster.write_kubeconfig(tmp_path / anchor, {"token": text})

    with_old_token = issue("old")
    config = cluster.write_kubeconfig(tmp_path / "config", {"tokenFile": str(token)})
    with Replicas(cluster, tmp_path, "--config", config) as replicas:
        leader, _ = replicas.pair()
        start_pair_of_ranks(cluster)
        issue("new")
        cluster.kubectl("delete", "secret", "old")
        until(lambda: "401" in cluster.cli("--config", with_old_token, "list", code=None).stderr)
        run_another(cluster, "afterwards")
        assert_ends_untouched(cluster)
        assert (leader.leads, len(leader.entries("leading"))) == (True, 1)
    assert history.created() == {"train-worker-0": 1, "train-worker-1": 1, "afterwards-master-0": 1}


@pytest.mark.soak
@pytest.mark.exclusive  # Restarts the API server.
def test_a_restart_of_the_api_server_which_expires_the_watches(idle_cluster, replicas):
    cluster = idle_cluster
    first, second = replicas.pair()
    replicas.route_to(first, second)
    start_pair_of_ranks(cluster)
    pods = {name: each["metadata"]["uid"] for name, each in cluster.objects("pods").items()}

    # The standby sleeps through a job's whole life, and a new server has no history to replay to it.
    with second.frozen():
        run_another(cluster, "unseen")
        with cluster.lab.api_server_away():
            until(lambda: first.entries("no longer leading"), "the leader's term to run out")
            assert (first.probe("/healthz"), first.probe("/readyz")) == (200, 200)
        run_another(cluster, "afterwards")
    until(
        lambda: any("410" in each["error"] for each in second.entries("cache interrupted")),
        "an expired watch",
    )

    first.process.send_signal(signal.SIGTERM)
    run_another(cluster, "last")
    assert_ends_untouched(cluster)
    assert (
        pods.items()
        <= {name: each["metadata"]["uid"] for name, each in cluster.objects("pods").items()}.items()
    )
    creations = [path for each in (first, second) for path in each.writes() if path.endswith("/pods")]
    assert len(creations) == len(cluster.objects("pods")) == 5
