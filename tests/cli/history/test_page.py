"""The page, in Chromium. With HISTORY_SHOTS set to a directory, the tests leave screenshots there."""

import os
from pathlib import Path

import pytest
from msgspec.structs import replace

from tests.cli.history import histories
from tests.cli.history.browser import FLAWS, HOSTILE, chromium, require_chromium
from tests.cli.history.jobs import of_512_ranks, run_stepper
from torchrelay.model.history import ActivitySeconds, Cause, CompactedTotals, Excerpt
from torchrelay.ui.history_page import render

pytestmark = pytest.mark.xdist_group("chromium")

WIDE, PHONE = 1200, 360


@pytest.fixture(scope="module")
def browser():
    require_chromium()
    with chromium() as browser:
        yield browser


@pytest.fixture(scope="module")
def tab(browser):
    """With the requests and the complaints that it has seen."""
    # The page must be harmless even where its policy is ignored.
    page = browser.new_page(bypass_csp=True)
    requests, noises = [], []
    page.on("request", lambda request: requests.append(request.url))
    for event in ("console", "pageerror", "dialog"):
        page.on(event, lambda noise: noises.append(noise))
    return page, requests, noises


@pytest.fixture
def visit(tab, tmp_path):
    """Opens a page, or a history's, and checks what must hold of every one."""
    page, requests, noises = tab

    def visit(name, history=None):
        file = tmp_path / f"{name}.html"
        if history:
            file.write_text(render(history), encoding="utf-8")
        requests.clear()
        noises.clear()
        page.goto(file.as_uri())
        for width in (PHONE, 700, WIDE):
            page.set_viewport_size({"width": width, "height": 1400})
            assert page.evaluate(FLAWS) == [], f"at {width} px"
            if width in (PHONE, WIDE):
                keep_screenshots(page, f"{name}-{width}")
        assert (requests, noises) == ([file.as_uri()], [])
        assert page.locator("script, link, img, iframe, [src], [onerror], a:not([href^='#'])").count() == 0
        return page

    return visit


def keep_screenshots(page, name):
    if folder := os.environ.get("HISTORY_SHOTS"):
        for scheme in ("dark", "light"):
            page.emulate_media(color_scheme=scheme)
            page.screenshot(path=Path(folder, f"{name}-{scheme}.png"))


def headlines(page):
    titles, figures = (page.locator(f".headlines {part}").all_inner_texts() for part in ("dt", ".figure"))
    return dict(zip(titles, figures, strict=True))


def marked_lanes(page):
    """The label beside each mark of the timeline, by where both are drawn."""
    return page.evaluate("""() => {
      const middle = each => (box => box.top + box.height / 2)(each.getBoundingClientRect());
      const lanes = [...document.querySelectorAll('.ranks span')];
      return [...document.querySelectorAll('.plot .fault')].map(mark => {
        const distance = lane => Math.abs(middle(lane) - middle(mark));
        return lanes.reduce((a, b) => distance(a) <= distance(b) ? a : b).textContent;
      });
    }""")


def test_a_clean_run(local, visit):
    history = run_stepper(local, "ok", STEP_SECONDS="0.05")
    assert local.cli("history", "train", "--html", "clean.html").stdout == "wrote clean.html\n"
    page = visit("clean")
    assert page.inner_text("h1") == "train Succeeded"
    assert headlines(page) == {
        "Training": f"{history.seconds.training / history.seconds.total:.1%}",
        "Attempts": "1",
        "Time lost": "0s",
        "Restart": "none",
    }
    assert page.locator(".ranks span").all_inner_texts() == ["rank 0", "rank 1"]
    assert page.locator(".mark, #causes").count() == 0
    width = page.locator(".plot").bounding_box()["width"] * history.seconds.training / history.seconds.total
    assert page.locator(".bar.training").bounding_box()["width"] == pytest.approx(width, abs=1)

    def colours(scheme):
        page.emulate_media(color_scheme=scheme)
        return page.evaluate(
            "['color', 'backgroundColor'].map(name => getComputedStyle(document.body)[name])"
        )

    assert not set(colours("dark")) & set(colours("light"))


def test_fifty_attempts(local, visit):
    run_stepper(local, *["raise", "raise", "kill", "raise", "kill", "kill", "raise"] * 7, "ok")
    local.cli("history", "train", "--html", "fifty.html")
    page = visit("fifty")
    assert headlines(page)["Attempts"] == "50"
    assert page.locator("#attempts tbody tr").count() == 50
    assert marked_lanes(page) == [f"rank {number % 2}" for number in range(1, 50)]
    assert (local.folder / "fifty.html").stat().st_size < 200_000

    page.locator(".plot .fault").nth(48).click()
    cause = page.locator("article:target")
    assert 0 <= cause.bounding_box()["y"] < 1400
    for words in ("Attempt 49: Exception", "train-worker-1", "raise ValueError(words)", "Steps lost3"):
        assert words in cause.inner_text()
    cause.get_by_text("Last output of").first.click()
    assert "step 493: loss is nan" in cause.inner_text()


def test_512_ranks(visit, tmp_path):
    page = visit("512-ranks", of_512_ranks())
    assert marked_lanes(page) == ["ranks 288-319", "ranks 480-511"]
    whole, *_, halved = (bar.bounding_box()["height"] for bar in page.locator(".bar.training").all())
    assert halved == pytest.approx(whole / 2)
    assert "ranks 0-299,301-511 each lost its peers" in page.inner_text("#cause-1")
    hang = page.inner_text("#cause-2")
    assert (
        hang.index("Stack of rank 511")
        < hang.index("read_shard", hang.index("Stack of"))
        < hang.index("ranks 0-510")
    )
    assert (tmp_path / "512-ranks.html").stat().st_size < 40_000


def test_a_real_jobs_html_and_escape_codes_stay_text(local, visit):
    words = f"{HOSTILE} \x1b[1;31mred\x1b[0m \x1b[8mconcealed \x1b]0;title\x07 \u202egnirts"
    run_stepper(local, "raise", "ok", WORDS=words)
    local.cli("history", "train", "--html", "hostile.html")
    page = visit("hostile")
    assert page.title() == "train: history"
    assert HOSTILE in page.get_attribute(".plot .fault", "title")
    assert HOSTILE in page.inner_text(".message")
    page.get_by_text("Last output of").first.click()
    traceback, tail, *_ = page.locator("pre").all_inner_texts()
    for text in (traceback, tail):
        assert f"{HOSTILE} red concealed \\x1b]0;title\\x07 \\u202egnirts" in text
    assert page.locator("pre .red.bold").first.inner_text() == "red"
    assert not set("\x1b\x07\u202e") & set(page.content())


def test_no_text_of_a_status_can_add_to_the_page(visit):
    """Whoever can write a job's status chooses every one of them."""

    def having(text):
        excerpts = (Excerpt(ranks=text, text=text),)
        names = ("kind", "message", "pod", "node", "signal", "error", "place")
        cause = Cause(**dict.fromkeys(names, text), rank=1, traceback=f"{text}.")
        record = replace(
            histories.attempt(2, training=5),
            **dict.fromkeys(("endings", "stacks", "tails"), excerpts),
            cause=cause,
            delayed_by=text,
        )
        history = histories.history(record, earlier=CompactedTotals(attempts=1, causes={text: 1}))
        return replace(history, **dict.fromkeys(("name", "namespace", "state", "message", "note"), text))

    outline = "[...document.querySelectorAll('*')].map(each => [each.tagName, ...each.getAttributeNames()])"
    harmless = visit("harmless", having("rank 7")).evaluate(outline)
    page = visit("forged", having(HOSTILE))
    assert page.evaluate(outline) == harmless
    assert page.title() == f"{HOSTILE}: history"


def test_the_pages_policy_forbids_scripts_and_requests(browser, tmp_path):
    file, script = tmp_path / "page.html", "<script>document.title = 'ran'</script>"
    (tmp_path / "bait.css").write_text("h1 { display: none }")
    additions = f'{script}<link rel="stylesheet" href="bait.css"></body>'
    file.write_text(render(histories.one_brief_restart()).replace("</body>", additions), encoding="utf-8")
    with browser.new_page() as page:
        page.goto(file.as_uri())
        assert (page.title(), page.is_visible("h1")) == ("llama: history", True)


def test_a_brief_restart_is_marked_but_not_enlarged(visit):
    page = visit("brief", histories.one_brief_restart())
    plot, mark = (page.locator(name).bounding_box() for name in (".plot", ".plot .fault"))
    assert mark["x"] + mark["width"] / 2 == pytest.approx(plot["x"] + 0.4 * plot["width"], abs=1)
    assert page.locator(".bar.restarting").evaluate("bar => bar.getBoundingClientRect().width") < 0.1
    assert (headlines(page)["Training"], headlines(page)["Restart"]) == (">99.9%", "0.20s")


def test_5000_attempts_and_none(visit):
    page = visit("5000", histories.of_5000_attempts())
    assert headlines(page)["Attempts"] == "5,000"
    assert "4,936 earlier attempts" in page.inner_text("#timeline")
    visit("long-rows", histories.history(*histories.of_5000_attempts().attempts[:3]))
    page = visit("queued", histories.history(wait=ActivitySeconds(queued=5400), state="Created"))
    assert headlines(page) == {"Wall time": "1h30m"}
    assert visit("new", histories.history(state="Created")).locator("#timeline").count() == 0
