"""A fork behaves as a cold start would, or the ranks start cold. `script` runs a test both ways."""

import gzip
import os
import subprocess
import zipfile
from types import SimpleNamespace

import pytest

from tests.agent.harness import IDLE, PYTHON, TORCH_PYTHON, is_alive, wait_for, write
from torchrelay.agent.command.parser import parse_command
from torchrelay.agent.spawner import RankSpawner
from torchrelay.protocol import bundle
from torchrelay.protocol.launch import AgentSettings
from torchrelay.protocol.messages import RankExit

MARKED = "import os\nimported_by = os.getpid()\n"
"""A module that remembers which process imported it."""
WHO = "import os\nprint(*('rank' if each.imported_by == os.getpid() else 'server' for each in ({},)))\n"
# Enough of torch for the fork server's checks, which saves the real one's import.
FAKE_TORCH = f"""{MARKED}
from unittest.mock import MagicMock
cuda, ones, default_generator = MagicMock(), MagicMock(), MagicMock()
cuda.is_initialized.return_value = cuda._is_in_bad_fork.return_value = False
initial_seed = lambda: 2**60
"""


@pytest.mark.parametrize("target", [["src/train.py"], ["-m", "src.train"], ["-O", "-m", "src"]])
def test_a_fork_sees_the_interpreter_as_a_cold_start_does(pod, target):
    text = """
        import gc, os, signal, sys
        print(sys.argv, [each for each in sys.path if "torchrelay.zip" not in each], sys.flags)
        print(__name__, __file__, __package__, __spec__ and __spec__.name, sorted(globals()))
        print(vars(sys.modules["__main__"]) is globals(), type(__loader__), gc.isenabled())
        print([signal.getsignal(each) for each in (signal.SIGTERM, signal.SIGCHLD, signal.SIGUSR1)])
        print(signal.pthread_sigmask(0, []))
    """
    command = [PYTHON, *target, "a b", "--c"]
    agent = pod(command, {"src/train.py": text, "src/__main__.py": text})
    bare = subprocess.check_output(command, cwd=agent.folder, env=agent.env, text=True)
    assert (agent.run(lines=5), agent.report.cold_reason) == (bare.splitlines(), "")


def test_the_fork_server_imports_installed_modules_and_never_the_projects(pod, installed):
    env = installed({f"{name}.py": MARKED for name in ("first", "indirect", "late", "extra", "torch")})
    files = {
        "pkg/__init__.py": "from . import inner",
        "pkg/inner.py": f"{MARKED}import indirect\nif __name__ == '__main__': os.environ['A'] = '1'",
        "train.py": "import pkg, first, sys\nsys.path.append('x')\nimport late\n"
        + "assert 'torch' not in sys.modules\n"
        + WHO.format("first, pkg.inner.indirect, sys.modules['extra'], pkg.inner, late"),
    }
    agent = pod([PYTHON, "train.py"], files, env=env, preload=["missing", "extra", "pkg"])
    assert agent.run(lines=1) == ["server server server rank rank"]
    agent.wait(lambda: "missing is not preloaded" in agent.stderr and "pkg is not preloaded" in agent.stderr)


def test_torch_is_warm_wherever_the_script_imports_it(pod, installed):
    text = f"def main():\n    global torch\n    import torch\nmain()\n{WHO.format('torch')}"
    agent = pod([PYTHON, "train.py"], {"train.py": text}, env=installed({"torch.py": FAKE_TORCH}))
    assert agent.run(lines=1) == ["server"]


def test_omp_num_threads_is_set_before_the_imports_which_are_then_frozen(pod, installed):
    env = installed({"blas.py": "import os\nthreads = os.environ['OMP_NUM_THREADS']"})
    files = {"train.py": "import blas, gc\nprint(blas.threads, gc.get_freeze_count() > 0)"}
    assert pod([PYTHON, "train.py"], files, env=env, nproc_per_node="2").run(lines=2) == ["1 True"] * 2


def test_edits_take_effect_in_the_next_attempt(script, installed):
    env = installed({"lib.py": "word = 'installed'"})
    agent = script("import lib, own\nprint(lib.word, own.word)", {"own.py": "word = 'own'"}, env=env)
    assert agent.run(lines=1) == ["installed own"]
    assert agent.run({"own.py": "word = 'edited'"}, lines=1) == ["installed edited"]
    installed({"lib.py": "word = 'upgraded'"})
    assert agent.run(lines=1) == ["upgraded edited"]
    assert agent.run({"lib.py": "word = 'shadow'"}, lines=1) == ["shadow edited"]
    assert agent.run({"train.py": "import sys\nprint('lib' in sys.modules)"}, lines=1) == ["False"]


def test_an_import_that_is_edited_out_is_gone(pod, installed):
    agent = pod([PYTHON, "train.py"], {"train.py": "import lib"}, env=installed({"lib.py": ""}))
    agent.run()
    assert agent.run({"train.py": "import sys\nprint('lib' in sys.modules)"}, lines=1) == ["False"]
    assert agent.report.cold_reason == ""


SETS_FIRST = "sets the environment before torch is imported"
HANGS_FORKS = "import os, time\nos.register_at_fork(after_in_child=lambda: time.sleep(600))"
STARTS_THREAD = "import threading, time\nthreading.Thread(target=time.sleep, args=[600], daemon=True).start()"


@pytest.mark.parametrize(
    ("library", "files", "reason"),
    [
        ("", {"train.py": "import os\nos.environ['A'] = '1'\nimport torch"}, f"train.py:2 {SETS_FIRST}"),
        ("", {"train.py": "import own, torch", "own.py": "import os\nos.putenv('A', '')"}, SETS_FIRST),
        ("", {"train.py": "import os\ndef f(): os.environ.update(A='')\nx = f()\nimport torch"}, SETS_FIRST),
        ("import os\nos.getenv('RANK')", {}, "lib reads RANK"),
        ("import os\n'WORLD_SIZE' in os.environ", {}, "lib reads WORLD_SIZE"),
        ("import torch\ntorch.cuda.is_initialized.return_value = True", {}, "initialises CUDA"),
        ("import torch\ntorch.cuda._is_in_bad_fork.return_value = True", {}, "initialises CUDA"),
        ("import torch\ntorch.initial_seed = lambda: 42", {}, "seeds torch"),
        (HANGS_FORKS, {}, "a trial fork hung"),
        (STARTS_THREAD, {}, "starts the thread"),
        ("import colorsys", {"colorsys.py": ""}, "hides the installed module colorsys"),
        (
            "import os\nif 'TORCHRELAY_WATCHED' not in os.environ: os.abort()",
            {},
            "keeps dying, last of SIGABRT",
        ),
        ("import os\nos.environ['TORCHRELAY_WATCHED']", {}, "importing lib raised KeyError"),
    ],
    ids=lambda value: value[-24:] if isinstance(value, str) else "",
)
def test_in_doubt_ranks_start_cold_and_the_report_says_why(pod, installed, library, files, reason):
    env = installed({"lib.py": library, "torch.py": FAKE_TORCH})
    agent = pod([PYTHON, "train.py"], {"train.py": "import lib", **files}, env=env)
    agent.run()
    assert reason in agent.report.cold_reason


@pytest.mark.parametrize(("module", "first"), [("random", "0.84442"), ("numpy.random", "0.54881")])
def test_a_seed_that_a_library_sets_at_import_holds(pod, installed, module, first):
    env = installed({"lib.py": f"import {module} as rng\nrng.seed(0)"})
    agent = pod(
        [TORCH_PYTHON, "train.py"], {"train.py": "import lib\nprint(f'{lib.rng.random():.5f}')"}, env=env
    )
    assert agent.run(lines=1) == [first]
    assert "an import seeds" in agent.report.cold_reason


def test_a_librarys_own_generators_differ_by_rank_unless_it_seeded_them(pod, installed):
    library = """
        import random, numpy.random as np
        free = random, random.Random(), np, np.default_rng(), np.RandomState()
        seeded = random.Random(1), np.default_rng(1), np.RandomState(1)
    """
    text = "import lib\nprint(*(each.random() for each in (*lib.free, *lib.seeded)))"
    agent = pod(
        [TORCH_PYTHON, "train.py"], {"train.py": text}, env=installed({"lib.py": library}), nproc_per_node="2"
    )
    first, second = (line.split() for line in agent.run(lines=2, world_size=2))
    assert [a == b for a, b in zip(first, second, strict=True)] == [False] * 5 + [True] * 3
    assert agent.report.cold_reason == ""


def test_a_variable_that_is_set_after_torch_is_imported_still_reaches_its_lazy_parts(pod, installed):
    lazy = "import os\nlogs = os.getenv('TORCH_LOGS')"
    env = installed({"torch/__init__.py": FAKE_TORCH, "torch/_dynamo.py": lazy})
    text = (
        "import os, torch\nos.environ['TORCH_LOGS'] = 'all'\nimport torch._dynamo\nprint(torch._dynamo.logs)"
    )
    assert pod([PYTHON, "train.py"], {"train.py": text}, env=env).run(lines=1) == ["all"]


def test_lightning_and_torchmetrics_get_the_forks_rank(pod, installed):
    """Stand-ins, which read and keep the rank where Lightning 2.6 and torchmetrics 1.9 do."""
    reads = "import os\ndef rank_zero_only(): pass\nrank_zero_only.rank = int(os.environ.get('{}', 0))"
    modules = {
        "lightning/fabric/utilities/rank_zero.py": "RANK",
        "torchmetrics/utilities/prints.py": "LOCAL_RANK",
    }
    env = installed({file: reads.format(variable) for file, variable in modules.items()})
    text = """
        from lightning.fabric.utilities import rank_zero
        from torchmetrics.utilities import prints
        print(rank_zero.rank_zero_only.rank, prints.rank_zero_only.rank)
    """
    agent = pod([PYTHON, "train.py"], {"train.py": text}, env=env, nproc_per_node="2")
    assert sorted(agent.run(lines=2, first_rank=2, world_size=4)) == ["2 0", "3 1"]
    assert agent.report.cold_reason == ""


def test_a_dead_fork_server_is_restarted_without_harm_to_ranks(pod, installed):
    env = installed({"lib.py": f"{MARKED}import time\nwhile os.path.exists('hold'): time.sleep(0.01)"})
    agent = pod([PYTHON, "train.py"], {"train.py": f"import lib\n{WHO.format('lib')}{IDLE}"}, env=env)
    agent.ready()
    fork_server = agent.fork_server()
    agent.start()
    agent.lines(1)
    agent.stop()
    agent.start()
    agent.lines(1)
    assert is_alive(fork_server.pid)
    write(agent.folder, {"hold": ""})
    fork_server.kill()
    agent.until(lambda report: not report.ready)
    (agent.folder / "hold").unlink()
    assert (agent.ready().running, agent.report.endings) == (True, [])
    agent.start()
    assert agent.lines(1) == ["server"]


@pytest.mark.parametrize("last_line", ["", "import gc; gc.freeze()", "sys.held = globals()", "1/0"])
def test_a_ranks_exit_finishes_what_the_interpreters_would(script, last_line):
    text = f"""
        import atexit, ctypes, gzip, sys, threading, zipfile
        plain = open("plain", "w"); plain.write("kept")
        packed = gzip.open("packed", "wt"); packed.write("kept")
        archive = zipfile.ZipFile("archive", "w"); archive.writestr("kept", "")
        libc = ctypes.CDLL(None); libc.fopen.restype = ctypes.c_void_p
        libc.fputs(b"kept", ctypes.c_void_p(libc.fopen(b"from-c", b"w")))
        threading.Thread(target=lambda: (threading.main_thread().join(), print("thread"))).start()
        atexit.register(print, "atexit")
        {last_line}
    """
    agent = script(text)
    agent.fail()
    assert agent.lines(2) == ["thread", "atexit"]
    assert (agent.folder / "from-c").read_text() == "kept"
    if agent.report.cold_reason:
        return  # The interpreter itself may close a file before the buffer above it.
    assert (agent.folder / "plain").read_text() == "kept"
    assert gzip.decompress((agent.folder / "packed").read_bytes()) == b"kept"
    with zipfile.ZipFile(agent.folder / "archive") as archive:
        assert archive.namelist() == ["kept"]


def test_exit_codes_are_the_interpreters(script):
    agent = script("")
    assert agent.fail({"train.py": "raise SystemExit(259)"}) == RankExit(0, 3, reason="Own")
    assert agent.fail({"train.py": "raise SystemExit"}) == RankExit(0, 0)
    assert agent.fail({"train.py": "raise KeyboardInterrupt"}).signal == "SIGINT"


def test_a_tee_that_closes_its_file_is_no_failure_but_a_failed_flush_is(script):
    text = """
        import sys
        class Tee:
            def __init__(self): self.console, self.file = sys.stdout, open("log", "w")
            def __del__(self): self.file.close()
            def write(self, text): self.console.write(text); self.file.write(text)
            def flush(self): self.console.flush(); self.file.flush()
        sys.stdout = Tee()
        print("trained")
    """
    agent = script(text)
    assert (agent.run(lines=1), (agent.folder / "log").read_text()) == (["trained"], "trained\n")
    assert agent.fail({"train.py": text + "    sys.stdout.file.close()"}).exit_code == 120


@pytest.mark.parametrize("code", [0, 7])
def test_an_excepthook_may_choose_the_exit_code(script, code):
    agent = script(f"import sys\nsys.excepthook = lambda *_: sys.exit({code})\n1/0")
    assert agent.fail().exit_code == code
    assert not any(each.exit_code is None for report in agent.coordinator.reports for each in report.endings)


def test_daemon_threads_do_not_run_on_while_their_files_are_finalised(script):
    text = """
        import threading, time
        class Log:
            is_closed = False
            def __del__(self):
                self.is_closed = True
                thread.join(5)
        def keep_writing(log):
            while not log.is_closed:
                time.sleep(0.001)
            open("ran-on", "w")
            raise ValueError("closed")
        thread = threading.Thread(target=keep_writing, args=[Log()], daemon=True)
        thread.start()
    """
    agent = script(text)
    agent.run()
    assert (agent.stderr, (agent.folder / "ran-on").exists()) == ("", False)


@pytest.mark.parametrize(
    ("insertion", "reason"),
    [
        ("sys.path.insert(0, 'vendor')", "hides the installed module colorsys"),
        ("here = Path(__file__).parent; sys.path.insert(0, str(here / 'vendor'))", "hides"),
        ("sys.path = [os.path.join(os.path.dirname(__file__), 'vendor')] + sys.path", "hides"),
        ("for each in ['vendor']: sys.path[:0] = [each]", "train.py:3 puts a directory on sys.path"),
        ("sys.path.insert(0, str(Path(__file__).resolve().parents[0] / 'other'))", ""),
        ("sys.path.append(input.__name__)", ""),
    ],
)
def test_a_file_in_an_inserted_directory_wins_as_it_would_cold(pod, insertion, reason):
    text = f"import os, sys\nfrom pathlib import Path\n{insertion}\nimport colorsys\nprint(colorsys.__file__)"
    agent = pod([PYTHON, "train.py"], {"train.py": text, "vendor/colorsys.py": ""}, preload=["colorsys"])
    assert ("vendor" in agent.run(lines=1)[0]) == bool(reason) == bool(agent.report.cold_reason)
    assert reason in agent.report.cold_reason


@pytest.mark.parametrize(
    ("module", "making", "is_warm"),
    [
        ("lib", "kept = tempfile.TemporaryDirectory(); name = kept.name", False),
        ("lib", "name = tempfile.mkdtemp(); atexit.register(os.rmdir, name)", False),
        ("lib", "kept = tempfile.NamedTemporaryFile(); name = kept.name", True),
        ("lib", "import logging, multiprocessing.pool; name = '.'; atexit.register(print)", True),
        (
            "torch.distributed.nn.jit.instantiator",
            "_TEMP_DIR = tempfile.TemporaryDirectory(); name = _TEMP_DIR.name\n"
            "atexit.register(_TEMP_DIR.cleanup)",
            True,
        ),
    ],
)
def test_no_rank_removes_what_an_import_made_for_others(pod, installed, tmp_path, module, making, is_warm):
    library = f"import atexit, os, tempfile\n{making}"
    env = installed({module.replace(".", "/") + ".py": library, "torch/__init__.py": FAKE_TORCH})
    text = f"import gc, os, {module} as lib\nassert os.path.exists(lib.name)\ngc.freeze()"
    agent = pod([PYTHON, "train.py"], {"train.py": text}, env={**env, "TMPDIR": str(tmp_path)})
    agent.run()
    agent.run()
    assert not agent.report.cold_reason if is_warm else "exit handler" in agent.report.cold_reason


def test_each_fork_gets_its_own_of_the_temporary_directories_that_an_import_only_made(
    pod, installed, tmp_path
):
    """The stand-in keeps one in a module and one in a class, as wandb 0.32 does."""
    library = """
        import atexit, tempfile
        media = tempfile.TemporaryDirectory("-media")
        atexit.register(media.cleanup)
        class Artifact:
            staging = tempfile.TemporaryDirectory(suffix="-artifacts")
        with tempfile.TemporaryDirectory():
            pass
    """
    text = """
        import os, tracker
        for directory in (tracker.media, tracker.Artifact.staging):
            open(os.path.join(directory.name, "image"), "x").close()
            print(directory.name)
    """
    (temporary := tmp_path / "tmp").mkdir()
    env = {**installed({"tracker.py": library}), "TMPDIR": str(temporary)}
    agent = pod([PYTHON, "train.py"], {"train.py": text}, env=env, nproc_per_node="2")
    paths = {*agent.run(lines=4), *agent.run(lines=4)}
    assert agent.report.cold_reason == ""
    assert sorted(path.rpartition("-")[2] for path in paths) == ["artifacts"] * 4 + ["media"] * 4
    assert list(temporary.iterdir()) == []


def test_an_import_that_hangs_is_named_and_then_given_up(installed, tmp_path, monkeypatch):
    env = {**os.environ, **installed({"slow.py": IDLE})}
    write(tmp_path, {"train.py": "import slow"})
    (tmp_path / "agent.zip").write_bytes(bundle.build())
    clock = SimpleNamespace(monotonic=lambda: 0)
    monkeypatch.setattr("torchrelay.agent.spawner.time", clock)
    command = parse_command([PYTHON, str(tmp_path / "train.py")], env)
    for name, value in env.items():
        monkeypatch.setenv(name, value)
    spawner = RankSpawner(command, tmp_path / "agent.zip", AgentSettings("", "", 0, ""))
    fork_server = spawner.helper_pid
    try:
        wait_for(lambda: spawner.receive() or "slow" in spawner._awaited)
        clock.monotonic = lambda: 300
        spawner.receive()
        spawner.receive()
        assert (spawner.ready, ["import of slow" in note for note in spawner.notes]) == (False, [True])
    finally:
        clock.monotonic = lambda: 601
        spawner.receive()
    assert spawner.ready
    assert "import of slow after 600 s" in spawner.cold_reason
    wait_for(lambda: not is_alive(fork_server))


def test_the_imports_at_the_top_of_a_lone_function_are_leading(pod, installed):
    env = installed({"early.py": MARKED, "late.py": MARKED})
    body = [
        "import early",
        "early.os.getcwd()",
        "import late",
        *WHO.format("early, late").splitlines(),
    ]
    text = "def train():\n" + "".join(f"    {line}\n" for line in body) + "train()\n"
    assert pod([PYTHON, "train.py"], {"train.py": text}, env=env).run(lines=1) == ["server rank"]
