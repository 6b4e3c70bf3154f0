"""An example as a supervised job, with a probe that notes its steps and can kill it inside a save."""

import shutil

from tests.support import CHECKOUT, until

_MAIN = 'if __name__ == "__main__":'
_PROBE = """\
def probe(home):
    import os, pathlib, signal, time
    from torch.optim.optimizer import register_optimizer_step_post_hook

    home, real_save = pathlib.Path(home), torch.save

    def on_step(optimizer, *_):
        if os.environ["RANK"] == "0" and isinstance(optimizer, torch.optim.AdamW):
            count = int(next(iter(optimizer.state.values()))["step"])
            attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"]) + 1
            with (home / "steps").open("a") as notes:
                notes.write(f"{{attempt}} {{os.environ['WORLD_SIZE']}} {{count}} {{time.time()}}\\n")
            if (home / "die-now").exists():
                die("die-now")
        if not (home / "hurry").exists():
            time.sleep({step_seconds})

    def save(*arguments, **options):
        real_save(*arguments, **options)
        is_snapshot = any(pathlib.Path(os.environ["TORCHRELAY_SNAPSHOT_DIRECTORY"]).glob("*"))
        if os.environ["RANK"] == "0" and (home / "die-saving").exists() and not is_snapshot:
            die("die-saving")

    def die(order):
        (home / order).unlink()
        (home / "died").write_text(str(time.time()))
        os.kill(os.getpid(), signal.SIGKILL)

    torch.save = save
    register_optimizer_step_post_hook(on_step)


probe({home!r})
"""


def probed(backend, script, step_seconds=0):
    """A copy of the script in the backend's folder. Its steps take that long until the gate `hurry` opens."""
    code = backend.folder / "code"
    shutil.copytree(CHECKOUT / "examples", code, dirs_exist_ok=True)
    source = script.read_text()
    assert _MAIN in source
    probe = _PROBE.format(home=str(backend.folder), step_seconds=step_seconds)
    (code / script.name).write_text(source.replace(_MAIN, probe + _MAIN))
    return code / script.name


def steps_of(backend):
    """Rank 0's: the attempt, the world size, the optimizer's count and the time."""
    return [(*map(int, line.split()[:3]), float(line.split()[3])) for line in backend.lines("steps")]


def until_training(backend, *, after, size, steps=2):
    """The number of the first attempt after that one to take so many steps at that size."""

    def look():
        job = backend.job()
        assert not job.finished, f"{job.message}\n{backend.cli('logs', 'train', '--tail=40').stdout}"
        attempts = [attempt for attempt, ranks, *_ in steps_of(backend) if attempt > after and ranks == size]
        return next((each for each in attempts if attempts.count(each) >= steps), None)

    return until(look, f"{size} ranks to train", 200)
