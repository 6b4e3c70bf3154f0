"""The harness itself: what it lets pass is what the manual may claim."""

import os
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.manual.blocks import Blocks
from tests.manual.matching import first_mismatch
from tests.manual.pages import Page
from tests.manual.plugin import pytest_runtest_call
from tests.manual.shell import Shell

OUTPUT = "NAME    STATUS   AGE\ndigits  RUNNING  1m20s\nstep 204, 99.8% after 12 ms\ndone\n"


@pytest.mark.parametrize(
    ("sample", "mismatch"),
    [
        pytest.param("digits RUNNING 3s\nstep 7, 100% after 2.5 s", None, id="numbers, times and spaces"),
        pytest.param("NAME ... AGE\n...\ndone", None, id="dots"),
        pytest.param("digits FAILED 3s", "digits FAILED 3s", id="another word"),
        pytest.param("digits RUNNING", "digits RUNNING", id="half a line"),
        pytest.param("NAME STATUS AGE\ndone", "done", id="lines left out with no dots"),
        pytest.param("done\n...\nNAME ...", "NAME ...", id="another order"),
    ],
)
def test_a_sample_of_output(sample, mismatch):
    assert first_mismatch(sample, OUTPUT) == mismatch


@pytest.fixture
def blocks_of(tmp_path, monkeypatch):
    def make(*fenced):
        page = tmp_path / "page.md"
        page.write_text("".join(f"```{language} test=any\n{text}\n```\n" for language, text in fenced))
        return Blocks(Page(page).blocks, shell)

    monkeypatch.chdir(tmp_path)
    shell = Shell(tmp_path)
    yield make
    shell.close()


def test_commands_share_their_state_and_are_counted_one_by_one(blocks_of, tmp_path):
    script = """# A comment.
mkdir in && cd in
export SHARED=NAME; private=2; unset HOME
for each in a b; do
    echo $each
done > \\
    letters
cat letters - <<END
$(printenv SHARED) $private $(printenv private HOME)
END"""
    blocks = blocks_of(("sh", script), ("text", "a\nb\nNAME 2"))
    blocks.fill(NAME="digits")
    blocks.step("mkdir")
    assert Path.cwd() == tmp_path / "in"
    assert len(blocks.unused) == 4
    output = blocks.run()
    assert output == "a\nb\ndigits 2 \n"
    blocks.shows(output)
    assert not blocks.unused
    assert "SHARED" not in os.environ


@pytest.mark.parametrize("script", ["false\ntrue", "false | cat", "for a in 1 2; do test $a = 2; done"])
def test_any_command_that_fails_fails_its_block(blocks_of, script):
    with pytest.raises(AssertionError, match="ended with 1, not 0"):
        blocks_of(("sh", script)).run()


def test_a_test_that_passes_with_a_command_left_fails(blocks_of):
    blocks = blocks_of(("sh", "true\necho left"))
    around_the_test = pytest_runtest_call(SimpleNamespace(funcargs={"blocks": blocks}))
    next(around_the_test)
    blocks.step()
    with pytest.raises(pytest.fail.Exception, match="did not use `echo left`"):
        next(around_the_test)


def test_an_excerpt_keeps_the_lines_order_and_depth_of_its_file(blocks_of, tmp_path):
    (source := tmp_path / "source.py").write_text("def f():\n    if a:\n        b()\n    c()\n    d()\n")
    blocks_of(("python", "if a:\n    b()\n...\nd()")).excerpt_of(source)
    for wrong in ("if a:\n    b()\n    c()", "d()\n...\nc()", "if a:\n    b()\nd()"):
        with pytest.raises(AssertionError, match="does not"):
            blocks_of(("python", wrong)).excerpt_of(source)
