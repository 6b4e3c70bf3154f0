"""The views, in Chromium."""

import json
import re
import shutil
from pathlib import Path

import pytest
from msgspec.structs import replace
from playwright.sync_api import expect

from tests.cli.history.browser import HOSTILE
from tests.support import manifests, until
from tests.support.supervised import python_role, supervised
from tests.ui.stored import RESUMED_FROM, StoredJobs, status_of
from torchrelay.model.status import SUCCEEDED

WORDS = f"<img src=x onerror=alert(1)>{HOSTILE} \x1b[31mred\x1b[0m \x1b]0;title\x07 \u202egnirts"
SHOWN = f"{HOSTILE} red \\x1b]0;title\\x07 \\u202egnirts"


def chart_data(page, index):
    return json.loads(page.locator("[data-chart]").nth(index).get_attribute("data-chart"))


@pytest.mark.slow
def test_every_view_of_a_real_training(backend, dashboard):
    tab, _ = dashboard(backend)
    page = tab.page
    tab.shows("#no-jobs", "No jobs yet")
    tab.check("no-jobs")

    (backend.folder / "words").write_text(WORDS)
    role = python_role(backend, shutil.copy(Path(__file__).with_name("training.py"), backend.folder))
    backend.apply(manifests.job(worker=role, annotations=supervised(), nprocPerNode="2"))
    tab.shows("#jobs .verdict", "degraded")
    tab.shows("#jobs .gist", "rank 1 on")
    for column, pattern in {
        "Step": r"\d+ / 100,000",
        "Time left": r"\d",
        "Steps/s": r"\d",
        "Useful": "%",
    }.items():
        tab.shows(f"[data-label='{column}']", re.compile(pattern))
    tab.check("jobs")
    assert "train" in tab.run_command("#title")

    tab.press("train")
    tab.shows("#diagnosis h2", "SlowRank")
    assert "rank 1 on" in tab.run_command("#diagnosis")
    tab.shows("#progress", re.compile(r"would lose\s*\d+ steps?\s+\S+ since (checkpoint|snapshot) \d+"))
    tab.shows("#cause-1 .message", HOSTILE)
    expect(page.locator("figure h3")).to_have_text(["loss", "steps a second", re.compile("^<img src=x")])
    expect(page.locator("figure canvas")).to_have_count(3)
    first = chart_data(page, 0)
    resumed_from = backend.job().supervision.history.attempts[1].first_step
    assert first["restarts"] == [{"attempt": 2, "step": resumed_from}]
    until(lambda: chart_data(page, 0)["steps"][-1] > first["steps"][-1], "the chart to grow")
    assert tab.figures("#history")["Attempts"] == "2"
    assert page.locator("#timeline .plot .fault").count() == 1
    tab.shows("#ledger", "restarting")
    tab.check("overview")

    tab.press("Ranks")
    tab.shows("#rank-1", "slow")
    heat = "all => all.map(i => Math.sign(i.style.getPropertyValue('--heat')) * (i.className ? -1 : 1))"
    assert page.locator("[data-phase=compute] i").evaluate_all(heat) == [0, 1]
    assert page.locator("[data-phase=waiting] i").evaluate_all(heat) == [0, -1]
    backend.open_gate("hold")
    until(lambda: any(b"holding still" in line.text for line in backend.client.log_lines("train")))
    tab.press("Take stacks")
    expect(page.locator(".stack h3")).to_have_text([re.compile("Rank 0 on"), re.compile("Rank 1 on")])
    assert "wait_for_release" in page.locator(".stack li").filter(has_text="training.py").last.evaluate(
        "frame => frame.parentElement.innerText"
    )
    tab.check("ranks")

    tab.press("Logs")
    tab.shows("#first-error", "First error of attempt 1: Exception")
    tab.shows("#lines", "holding still")
    tab.check("logs")
    tab.press("Log of rank 1 in that attempt")
    page.wait_for_url("**/logs?rank=1&attempt=1")
    tab.shows("#lines", f"step 3 of rank 1: <img src=x onerror=alert(1)>{SHOWN}")
    assert page.locator("#lines code").count() == len(tab.run_command("#logs").splitlines())
    assert "of rank 0" not in page.inner_text("#lines")
    page.keyboard.press("/")
    page.keyboard.type("STEP 3 of rank 1: <img src=x onerror=alert(1)>\"'\n")
    expect(page.locator("#lines code")).to_have_count(1)
    tab.shows("#lines .match", "step 3 of rank 1: <img")
    assert len(tab.run_command("#logs").splitlines()) == 1
    page.reload()
    expect(page.locator("#lines code")).to_have_count(1)
    tab.check("search")

    tab.press("Nodes")
    node = backend.job().supervision.history.attempts[0].cause.node
    tab.shows("#nodes tbody tr", re.compile(rf"{node}\s+Ready.*1 Exception", re.DOTALL))
    tab.shows("#faults tbody tr", "raised ValueError")
    assert node in tab.run_command("#title")
    tab.check("nodes")


@pytest.fixture
def stored(local):
    jobs = StoredJobs(local)
    yield jobs
    jobs.close()


def test_many_jobs_many_ranks_and_odd_numbers(local, stored, dashboard):
    for number in range(55):
        stored.add(f"sweep-{number:02}", 1, status_of(1, state=SUCCEEDED, seed=number))
    large = status_of(64, slow_rank=300)
    series = {
        "train/loss": "0:2 100:nan 200:1.5 300:inf",
        "val_loss": "5:0",
        "tiny": "1:1e-45 2:1.0001e-45",
        "huge": "1:3.4e38 2:3.4e38",
        "void": "1:nan",
        WORDS[:64]: "1:1e308 2:-1e308",
    }
    progress = replace(large.supervision.progress, series=series)
    stored.add("large", 64, replace(large, supervision=replace(large.supervision, progress=progress)))
    tab, _ = dashboard(local, "-A", "--local")
    page, names = tab.page, tab.page.locator("#jobs tbody th > a")

    expect(names).to_have_count(50)
    assert names.first.inner_text() == "default/large"
    lost = large.supervision.history.attempts[0].seconds.hung + 130
    tab.shows("[data-label='GPU h wasted']", f"{512 * lost / 3600:.1f}")
    tab.check("many-jobs")
    page.click("text=Next")
    expect(names).to_have_count(6)
    page.click("thead >> text=Useful")
    expect(names).to_have_count(50)
    shares = [float(each[:-1]) for each in page.locator("[data-label=Useful]").all_inner_texts()]
    assert shares == sorted(shares) != shares[::-1]
    page.keyboard.press("/")
    page.keyboard.type("sweep-4")
    expect(names).to_have_count(10)
    expect(page.locator("[type=search]")).to_be_focused()
    page.click(".groups >> text=Running")
    tab.shows("#no-jobs", "No job matches")

    tab.open("jobs/default/large?scale=log")
    assert tab.figures("#progress") == {
        "Step": "12,700",
        "Time left": "1h40m",
        "Steps a second": "1.22",
        "A crash would lose": "200 steps",
    }
    assert page.inner_text("#diagnosis .command code") == "torchrelay why large -n default --local"
    expect(page.locator("figure canvas")).to_have_count(7)
    tab.shows("figure", "NaN or infinite at 2 points")
    assert chart_data(page, 1)["restarts"] == [{"attempt": 2, "step": RESUMED_FROM}]
    page.locator("[data-chart]").first.focus()
    for key, readout in (
        ("Home", "step 0: 2"),
        ("ArrowRight", "step 100: not finite"),
        ("ArrowRight", "step 200: 1.5"),
    ):
        page.keyboard.press(key)
        tab.shows(".readout", readout)
    tab.check("odd-numbers")
    page.click("text=Linear scale")
    expect(page.locator("#scale-link")).to_have_text("Log scale")
    expect(page.locator("figure canvas")).to_have_count(7)

    tab.check("odd-numbers-linear")

    tab.open("jobs/default/large/ranks")
    assert page.locator("[data-phase=compute] i").count() == 512
    assert page.get_attribute("[data-phase=compute] i[style='--heat:1.0']", "title").startswith("rank 300:")
    tab.shows("#usage tbody tr", re.compile(r"rank 300\s+slow.*9\d%.*59.6 GiB / 80.0 GiB", re.DOTALL))
    tab.check("512-ranks")
    page.click("text=Show all")
    expect(page.locator("#usage tbody tr")).to_have_count(512)
