"""The agent's end of the connection."""

import hashlib
import ssl
import subprocess

import pytest

from tests.agent.harness import IDLE, PYTHON
from torchrelay.protocol.messages import VERSION, Hello


@pytest.fixture(scope="module")
def tls(tmp_path_factory):
    """A server's context, and its certificate's fingerprint."""
    folder = tmp_path_factory.mktemp("tls")
    key = "-newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -keyout key"
    command = f"openssl req -x509 {key} -subj /CN=test -out certificate"
    subprocess.run(command.split(), cwd=folder, check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(folder / "certificate", folder / "key")
    return context, hashlib.sha256(ssl.PEM_cert_to_DER_cert((folder / "certificate").read_text())).hexdigest()


def test_it_works_over_tls_with_the_pinned_certificate(pod, tls):
    agent = pod(["true"], tls=tls[0], fingerprint=tls[1])
    agent.run()
    assert agent.coordinator.hellos == [Hello(VERSION, "job-uid", "pod-uid", "sesame")]


def test_another_certificate_never_gets_the_token_and_the_log_says_so_once(pod, tls):
    agent = pod(["true"], tls=tls[0], fingerprint="0" * 64)
    agent.wait(lambda: "its certificate is not the one" in agent.stderr)
    seen = agent.coordinator.connections
    agent.wait(lambda: agent.coordinator.connections > seen + 1)
    assert (agent.coordinator.hellos, agent.stderr.count("\n")) == ([], 1)


@pytest.mark.parametrize("fault", ["closed", "silent", "garbage"])
def test_it_reconnects_and_training_goes_on(pod, fault):
    agent = pod([PYTHON, "train.py"], {"train.py": f"print('started')\n{IDLE}"})
    agent.start()
    agent.lines(1)
    if fault == "closed":
        agent.coordinator.hang_up()
    elif fault == "silent":
        agent.coordinator.answers = False
    else:
        agent.coordinator.send(b"\xff garbage\n")
    agent.wait(lambda: len(agent.coordinator.hellos) > 1)
    report = agent.heartbeats()
    assert (report.attempt, report.running, agent.stdout) == (1, True, "started\n")
