"""`history` as text and as data, and the file that `--html` writes."""

import json
import os
import re
import resource
import stat
import unicodedata

import pexpect
import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as some

from tests.cli.history import histories
from tests.cli.history.histories import attempt, history
from tests.cli.history.jobs import run_stepper
from tests.explain.asking import set_limit, until_ranks_are_in
from tests.support import until
from tests.support.backends import TORCHRELAY, refusal
from torchrelay.cli.render.history_text import ASCII, BLOCKS, Screen, TimelineLanes, print_history
from torchrelay.explain import history_view
from torchrelay.model.history import ActivitySeconds
from torchrelay.model.units import precise_duration
from torchrelay.ui.templating import styled_lines

HOSTILE = "\x1b[2J\x1b]0;title\x07\x9b31m\x08\x7f\u202egnirts\u2066 forged\rline 学習"
OUR_COLOURS = re.compile(r"\x1b\[(?:[012]|3[1-6])m")


def on_terminal(*arguments, columns=200, **env):
    """All that the command sends to a real terminal."""
    env = os.environ | {"TERM": "xterm", "LC_ALL": "C.UTF-8", "PYTHONIOENCODING": ""} | env
    with pexpect.spawn(TORCHRELAY, list(arguments), env=env, dimensions=(50, columns), timeout=200) as child:
        output = child.read().decode()
    assert child.exitstatus == 0, output
    return output.replace("\r\n", "\n")


def width(line):
    return len(line) + sum(unicodedata.east_asian_width(char) == "W" for char in line)


def is_inert(text):
    return text.replace("\n", "").isprintable()


@pytest.fixture
def shown(capsys):
    def shown(history, columns=80, **abilities):
        print_history(history, Screen(columns, **abilities))
        return capsys.readouterr().out.splitlines()

    return shown


def test_history(local, blocks):
    def until_attempt(number):
        until(lambda: len(client.history("digits").attempts) >= number, f"attempt {number}")

    client, story = local.client, {"workers": 3, "flags": ["--detach"], "STEP_SECONDS": "0.1"}
    run_stepper(local, "raise", "hang", "ok", name="digits", **story)
    until_attempt(2)
    until_ranks_are_in(client, "digits", "wait_for_peers", "wait_for_peers", "load_batch")
    set_limit(client, "digits", "hang-after", "3s")
    until_attempt(3)
    set_limit(client, "digits", "hang-after", None)
    assert client.wait("digits").succeeded

    recorded = client.history("digits")
    drawing = r"(?<=[a-z] )[ ·▁-█]+$|[┬─]+|^ +0 .*|^A column is .*"
    blocks.shows(blocks.run(), varying=rf"{drawing}|(?<=rank \d on )\S+|\S+\.py")
    blocks.run()
    assert "Attempt 2: Hang" in (local.folder / "digits.html").read_text()

    data = json.loads(local.cli("history", "digits", "-o", "json").stdout)
    assert data == yaml.safe_load(local.cli("history", "digits", "-o", "yaml").stdout)
    assert data["seconds"] == pytest.approx(dict(recorded.seconds.items()))
    steps = [(each["firstStep"], each["lastStep"], each["lostSteps"]) for each in data["attempts"]]
    assert steps == [(0, 13, 3), (10, 23, 3), (20, 33, None)]


def test_a_jobs_text_cannot_alter_a_terminal(local):
    run_stepper(local, "raise", "ok", WORDS=HOSTILE)
    coloured = on_terminal("history", "train")
    plain = on_terminal("history", "train", NO_COLOR="1")
    assert coloured != plain == OUR_COLOURS.sub("", coloured)
    assert is_inert(plain)
    assert r"ValueError: \x1b[2J\x1b]0;title\x07\x9b31m\x08\x7f\u202egnirts\u2066 forged line 学習" in plain
    assert max(map(width, plain.splitlines())) > 100

    narrow = on_terminal("history", "train", columns=50, LC_ALL="C", TERM="dumb")
    assert is_inert(narrow)
    assert narrow.isascii()
    assert max(map(len, narrow.splitlines())) == 50

    assert is_inert(local.cli("history", "train").stdout)
    assert is_inert(on_terminal("history", "train", "--html", "-"))
    for form in ("json", "yaml"):
        text = on_terminal("history", "train", "-o", form)
        assert is_inert(text)
        assert HOSTILE.partition("\r")[0] in yaml.safe_load(text)["attempts"][0]["cause"]["traceback"]


def test_the_page_is_written_whole_or_not_at_all(local):
    local.submit("true")
    local.cli("wait", "train")
    assert "only a supervised job's time is told apart" in local.cli("history", "train").stdout
    folder = local.folder / "pages"
    folder.mkdir()
    page, link = folder / "old.html", folder / "link.html"
    page.write_text("old")
    page.chmod(0o600)
    link.symlink_to(page)

    def leave_little_room():
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))

    assert "File too large" in refusal("history", "train", "--html", page, preexec_fn=leave_little_room)
    assert "not found" in refusal("history", "nobody", "--html", page)
    for words, advice in [
        (["pages/missing/a.html"], "cannot write pages/missing/a.html (No such file or directory)"),
        (["pages"], "(Is a directory)"),
        (["pages/new/"], "such as pages/new/history.html"),
        ([""], "needs a file's name"),
        (["-", "-o", "json"], "give --html a file"),
    ]:
        assert advice in refusal("history", "train", "--html", *words)
    assert (page.read_text(), set(folder.iterdir())) == ("old", {page, link})

    assert json.loads(local.cli("history", "train", "--html", link, "-o", "json").stdout)["name"] == "train"
    assert link.is_symlink()
    assert stat.S_IMODE(page.stat().st_mode) == 0o600
    for output in ("-", "/dev/stdout"):
        assert page.read_text() == local.cli("history", "train", "--html", output).stdout
    assert page.read_text().endswith("</html>")


def test_a_brief_restart_shows_as_a_sliver(shown):
    lines = shown(histories.one_brief_restart(), 62)
    assert lines[3:7] == [
        "attempt     1                   2",
        "training    " + "█" * 50,
        "restarting                     ·",
        "ended                          x",
    ]
    words = [" ".join(line.split()) for line in lines]
    assert "2 1 2 0.20s 6h00m 3990-10000 - Succeeded" in words
    assert "restarting 0.20s <0.1% <0.1 h" in words


def test_5000_attempts_fill_a_few_screens(shown):
    lines = shown(histories.of_5000_attempts(), 120)
    assert lines[0].endswith("5,000 attempts, 4,964 faults")
    assert "4,936 earlier attempts (3d23h; 4,000 Signal, 900 ConnectionLost, 36 Resized)" in lines[1]
    assert len(lines) < 100
    assert "3d23h20m" in "".join(lines[:12])


def test_ends_that_share_a_column_are_counted():
    lengths = [15, *[0.1] * 2, 20, *[0.1] * 11, 20]
    crashes = (attempt(number, "Signal", training=each) for number, each in enumerate(lengths, 1))
    lanes = TimelineLanes(
        history(*crashes, attempt(17, "Resized", training=20), wait=ActivitySeconds(queued=23.7)), 10, ASCII
    )
    assert lanes.endings() == " 3 * x o  "


@pytest.mark.parametrize("columns", [20, 40, 60, 80, 300])
def test_every_line_fits(shown, columns):
    wordy = attempt(1, "Exception", message="学習 " * 100, fields={"delayed_by": "no room " * 50}, training=9)
    waiting = history(wait=ActivitySeconds(queued=5), state="Created")
    for each in (histories.of_5000_attempts(), history(wordy), waiting, history()):
        assert max(map(width, shown(each, columns))) <= columns
        assert "".join(shown(each, columns, has_unicode=False)).isascii()
    assert ("学習 " * 100).strip() in "".join(shown(history(wordy), None))


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(
    some.lists(
        some.dictionaries(some.sampled_from([*history_view.MEANINGS]), some.floats(0.001, 1e6), min_size=1),
        min_size=1,
        max_size=8,
    ),
    some.integers(8, 148),
)
def test_each_lane_is_to_scale_and_none_is_blank(times, cells):
    job = history(*(attempt(number, **each) for number, each in enumerate(times, 1)))
    lanes = TimelineLanes(job, cells, BLOCKS).activities()
    for activity, seconds in job.seconds.items():
        marks = lanes.get(activity, "").replace(" ", "")
        assert bool(marks) == bool(seconds)
        drawn = sum(BLOCKS.levels.find(mark) + 1 for mark in marks) / 8
        assert drawn == pytest.approx(cells * seconds / job.seconds.total, abs=len(marks) / 16 + 1e-6)


def test_steps_are_lost_to_the_next_attempt_that_took_any():
    steps = [(0, 130), (None, None), (100, 150), (150, 170), (0, 20)]
    job = history(*(attempt(number, "Signal", steps=each) for number, each in enumerate(steps, 1)))
    assert [each.lost_steps for each in history_view.attempts(job)] == [30, None, 0, 170, None]


@pytest.mark.parametrize(
    ("seconds", "text"),
    [
        (0, "0s"),
        (0.0001, "1ms"),
        (0.214, "0.21s"),
        (0.999, "1.0s"),
        (59.97, "1m00s"),
        (3599.7, "1h00m"),
        (47 * 3600 + 120, "47h02m"),
        (76 * 3600, "3d04h"),
    ],
)
def test_durations(seconds, text):
    assert precise_duration(seconds) == text


@pytest.mark.parametrize(
    ("log", "lines"),
    [
        pytest.param(
            "\x1b[1;91ma\nb\x1b[22mc\x1b[md",
            [[("a", "red bold")], [("b", "red bold"), ("c", "red"), ("d", "")]],
            id="colour carries on",
        ),
        pytest.param(
            "\x1b[38;5;31ma\x1b[48;2;1;31;1mb", [[("a", ""), ("b", "")]], id="arguments are no codes"
        ),
        pytest.param(
            "1%\r2%\r\ndone\n", [[("1%", "")], [("2%", "")], [("done", "")]], id="nothing is overwritten"
        ),
        pytest.param("\x1b[2Ka", [[("\x1b[2Ka", "")]], id="other codes stay text"),
    ],
)
def test_a_logs_colours(log, lines):
    assert styled_lines(log) == lines


def test_a_running_script_with_no_steps_is_given_no_share_of_training(shown):
    headline = shown(history(attempt(1, starting=20), state="Running"))[0]
    assert headline == "llama: Running after 20.0s, no step seen, 1 attempt, 0 faults"
