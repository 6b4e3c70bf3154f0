"""The failure classifier, on the wording of torch, gloo, NCCL and the CUDA runtime."""

import json
import signal
from types import SimpleNamespace

import pytest

from torchrelay.agent.rank import ExceptionInfo, RankDirectory, hooks
from torchrelay.protocol.failures import PEER_EXITED_TYPE, ErrorScanner, classified, summary
from torchrelay.protocol.messages import RankExit

ECC = "CUDA error: uncorrectable ECC error encountered"
NCCL_SYSTEM = (
    "torch.distributed.DistBackendError: NCCL error in: /pytorch/torch/csrc/distributed/NCCLUtils.cpp:94, "
    "unhandled system error (run with NCCL_DEBUG=INFO for details), NCCL version 2.27.3\n"
    "ncclSystemError: System call (e.g. socket, malloc) or external library call failed or device error. \n"
    "Last error:\n"
)
NO_SHM = "Error while creating shared memory segment /dev/shm/nccl-Vb3Hq1 (size 9637888)"
WATCHDOG = (
    "terminate called after throwing an instance of 'c10::DistBackendError'\n  what():  [PG ID 0 PG GUID "
    "0(default_pg) Rank 1] Process group watchdog thread terminated with exception: "
)
TEXTS = [
    (ECC, "DeviceFault"),
    ("CUDA error: uncorrectable NVLink error detected during the execution", "DeviceFault"),
    ("CUDA error: CUDA-capable device(s) is/are busy or unavailable", "DeviceFault"),
    ("Unexpected error from cudaGetDeviceCount(). Error 802: system not yet initialized", "DeviceFault"),
    (f"{ECC}\nNCCL communicator was aborted on rank 1.", "DeviceFault"),
    ("CUDA error: device-side assert triggered\nNCCL communicator was aborted on rank 1.", "Own"),
    ("CUDA error: an illegal memory access was encountered", "Own"),
    ("CUDA out of memory. Tried to allocate 2.00 GiB", "Own"),
    ("[Errno 104] Connection reset by peer", "Own"),
    ("503: the server is busy or unavailable", "Own"),
    (NCCL_SYSTEM + NO_SHM, "Own"),
    (NCCL_SYSTEM + "socketProgress: Connection closed by remote peer node2<40212>", "PeerLost"),
    ("ncclRemoteError: A call failed possibly due to a network error", "PeerLost"),
    ("CUDA error: Invalid access of peer GPU memory over nvlink or a hardware error", "PeerLost"),
    ("[gloo/transport/tcp/pair.cc:547] Connection closed by peer [10.0.0.2]:5", "PeerLost"),
    (
        "[gloo/transport/tcp/x.cc:78] Timed out waiting 2000ms for recv operation to complete",
        "CollectiveTimeout",
    ),
    ("[Rank 1] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=9)", "CollectiveTimeout"),
    ("[Rank 1] Work WorkNCCL(SeqNum=9) timed out in blocking wait.", "CollectiveTimeout"),
    ("ProcessGroupNCCL's watchdog got stuck for 480 seconds without making progress", "CollectiveTimeout"),
]


def scanned(text, chunk=7):
    scanner, data = ErrorScanner(), text.encode()
    for at in range(0, len(data), chunk):
        scanner.add(data[at : at + chunk])
    return scanner


def raised(text):
    return RankExit(0, error=f"RuntimeError: {text}", error_type="builtins.RuntimeError")


@pytest.mark.parametrize(("text", "reason"), TEXTS)
def test_an_exception_an_abort_and_an_older_agents_report_agree(text, reason):
    stderr = f"{WATCHDOG}{text}\nframe #0\n"
    assert classified(raised(text), "").reason == reason
    assert classified(RankExit(0, signal="SIGABRT"), scanned(stderr).text).reason == reason
    assert classified(RankExit(0, signal="SIGABRT", traceback=stderr)).reason == reason


def test_an_abort_keeps_what_and_nccls_last_error():
    ending = classified(RankExit(0, signal="SIGABRT"), scanned(f"{WATCHDOG}{NCCL_SYSTEM}{NO_SHM}\n").text)
    assert "watchdog thread terminated" in summary(ending)
    assert summary(ending).endswith(f"Last error: {NO_SHM}")


def test_stderr_explains_only_an_exception_that_is_secondary():
    assert classified(raised("bad batch"), ECC).reason == "Own"
    ending = classified(raised("NCCL communicator was aborted"), ECC)
    assert (ending.reason, summary(ending).endswith(ECC)) == ("DeviceFault", True)


def test_a_peers_exit_from_its_session_is_secondary_whatever_the_message():
    name = PEER_EXITED_TYPE
    assert classified(RankExit(0, error=f"{name}: any words", error_type=name)).reason == "PeerLost"


def test_a_kill_is_never_secondary():
    assert classified(RankExit(0, signal="SIGKILL"), "Connection closed by peer").reason == "Own"


def test_an_error_counts_until_the_rank_has_trained_on_after_it():
    scanner = scanned(f"{ECC}\n")
    for step in (1, 1):  # The first step may have come before the error.
        scanner.note_progress(step)
        assert scanner.text == ECC
    scanner.note_progress(2)
    assert not scanner.text


@pytest.mark.parametrize("peer", ["Connection closed by peer", "timed out in blocking wait.", None])
def test_behind_torchrun_the_culprit_is_the_same(tmp_path, peer):
    folder = RankDirectory(tmp_path)
    for pid, error in enumerate([peer, "ConnectionResetError: Connection reset by peer"]):
        if error:
            folder.exception_of(pid).write_text(json.dumps(ExceptionInfo(error)))
    ends = [
        SimpleNamespace(pid=pid, exitcode=-signal.SIGABRT, signal_name=lambda: "SIGABRT") for pid in (0, 1)
    ]
    error = type("ChildFailedError", (), {"failures": dict(enumerate(ends))})()
    assert hooks.root_failure(error, folder).error.endswith("(in torchrun's rank 1)")


@pytest.mark.parametrize("hint", ["Search for `cudaErrorECC' in", "CUDA kernel errors might be asynchronous"])
def test_a_summary_leaves_out_torchs_general_advice(hint):
    assert summary(classified(raised(f"{ECC}\n{hint}\nFor debugging consider"))).endswith(ECC)
