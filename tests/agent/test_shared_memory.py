"""An attempt leaves none of its own shared memory behind, and touches no one else's."""

import uuid
from pathlib import Path

import psutil
import pytest

from tests.agent.harness import IDLE, TORCH_PYTHON
from tests.support import until

SHM = Path("/dev/shm")
IMPORTS = "import multiprocessing, os\nfrom multiprocessing.shared_memory import SharedMemory\n"


@pytest.fixture
def name():
    """A prefix for this test's files in /dev/shm."""
    prefix = f"torchrelay-test-{uuid.uuid4().hex}"
    yield prefix
    for file in SHM.glob(f"{prefix}*"):
        file.unlink()


def test_a_killed_ranks_segments_and_semaphores_go_before_the_next_attempt(script, name):
    text = f"""{IMPORTS}
index = SharedMemory("{name}", create=True, size=4096)
if not os.fork():
    SharedMemory("{name}-child", create=True, size=4096)
    os._exit(0)
os.wait()
lock = multiprocessing.get_context("spawn").Lock()
with lock:
    print("sem." + lock._semlock.name[1:])
{IDLE}"""
    agent = script(text)
    for _ in range(2):
        agent.start()
        files = [SHM / each for each in (name, f"{name}-child", *agent.lines(1))]
        agent.heartbeats()
        assert [file.exists() for file in files] == [True] * 3
        agent.stop()
        agent.over()
        assert [file.exists() for file in files] == [False] * 3


def test_recording_a_semaphore_corrupts_no_memory(script):
    text = f"{IMPORTS}for _ in range(50): multiprocessing.get_context('spawn').Lock()\nprint('done')"
    assert script(text, env={"PYTHONMALLOC": "debug"}).run(lines=1) == ["done"]


def test_the_files_of_other_processes_stay(script, name):
    attached, replaced, meanwhile = (SHM / f"{name}-{each}" for each in ("attached", "replaced", "meanwhile"))
    attached.write_text("theirs")
    text = f"""{IMPORTS}
try:
    SharedMemory("{attached.name}", create=True, size=6)
except FileExistsError:
    held = SharedMemory("{attached.name}"), SharedMemory("{replaced.name}", create=True, size=6)
print("ready")
{IDLE}"""
    agent = script(text)
    agent.start()
    agent.lines(1)
    meanwhile.write_text("theirs")
    meanwhile.replace(replaced)
    meanwhile.write_text("theirs")
    agent.stop()
    agent.over()
    assert [file.read_text() for file in (attached, replaced, meanwhile)] == ["theirs"] * 3


def test_records_do_not_pile_up_while_a_script_frees_its_own_segments(script):
    text = f"{IMPORTS}for _ in range(50): SharedMemory(create=True, size=1).unlink()\nprint('done')\n{IDLE}"
    agent = script(text)
    agent.start()
    agent.lines(1)
    agent.wait(lambda: not list((agent.scratch / "shared-memory").iterdir()))


def test_tensors_that_torch_shared_by_file_name_go_with_a_killed_rank(pod):
    text = f"""import os, torch
torch.multiprocessing.set_sharing_strategy("file_system")
batch = torch.ones(1024).share_memory_()
print(os.getpid())
{IDLE}"""
    agent = pod([TORCH_PYTHON, "train.py"], {"train.py": text}, warm_start=False)
    agent.start()
    [pid] = agent.lines(1)
    mapped = Path(f"/proc/{pid}/maps").read_text().split()
    [file] = (Path(each) for each in mapped if each.startswith(f"{SHM}/torch_{pid}_"))
    assert file.exists()
    agent.stop()
    agent.over()
    assert not file.exists()


def test_a_local_job_leaves_none_even_if_its_agent_is_killed(local, name):
    # The resource tracker is told nothing, as by libraries that share a segment between ranks.
    text = f"""{IMPORTS}
multiprocessing.resource_tracker.register = lambda *_: None
index = SharedMemory("{name}", create=True, size=4096)
print(os.getppid(), file=open("agent", "w"), flush=True)
{IDLE}"""
    (local.folder / "train.py").write_text(text)
    local.cli("run", "--name=train", "--retry=0", "--detach", "train.py")
    until(lambda: local.lines("agent"), "the segment")
    assert (SHM / name).exists()
    psutil.Process(int(local.lines("agent")[0])).kill()
    assert local.client.wait("train").state == "Failed"
    assert not (SHM / name).exists()
