"""`list`, `wait` and `delete` with several names or a selector."""

import pytest

from tests.support.backends import refusal
from tests.support.manifests import job
from torchrelay import TorchrelayError
from torchrelay.client.lookup import parse_selector


@pytest.mark.parametrize(
    ("selector", "matches"),
    [
        ("sweep=lr", True),
        ("sweep == lr, seed=1", True),
        ("sweep=lr,seed=2", False),
        ("sweep!=lr", False),
        ("other!=lr", True),
        ("sweep", True),
        ("!sweep", False),
        ("sweep=", False),
        ("seed in (1, 2),sweep", True),
        ("seed notin (1,2)", False),
        ("other notin (1)", True),
    ],
)
def test_a_selector_means_what_it_does_to_kubernetes(selector, matches):
    assert parse_selector(selector)({"sweep": "lr", "seed": "1"}) is matches


@pytest.mark.parametrize("selector", ["", " ", "a,", "=b", "a=b=c", "a in ()", "a in (1", "a b"])
def test_a_bad_or_empty_selector_selects_nothing(selector):
    with pytest.raises(TorchrelayError, match="not a label selector"):
        parse_selector(selector)


def test_one_wait_outlasts_a_failure_and_a_deletion(backend):
    scripts = {"good": "gate end", "bad": "exit 3", "gone": "gate never", "other": "gate never"}
    jobs = [job(name, master=backend.role(script, policy="Never")) for name, script in scripts.items()]
    for each in jobs[:3]:
        each["metadata"]["labels"] = {"sweep": "lr"}
    backend.apply(jobs)

    listed = backend.cli("list", "-l", "sweep=lr").stdout.splitlines()[1:]
    assert {line.split()[0] for line in listed} == {"good", "bad", "gone"}
    assert {each.name for each in backend.client.list("good", "other")} == {"good", "other"}
    assert "(good, other)" in backend.cli("wait", "good", "other", "--timeout=0s", code=124).stderr
    assert "job typo not found" in refusal("wait", "good", "typo")
    assert "not a label selector" in refusal("delete", "-l", "")
    assert "no job" in refusal("wait", "-l", "sweep=typo")

    ending = backend.client.wait_all(selector="sweep=lr")
    assert next(ending).name == "bad"
    backend.client.delete("gone")
    assert next(ending).message == "job gone was deleted before it finished"
    backend.open_gate("end")
    assert [(each.name, each.state) for each in ending] == [("good", "Succeeded")]
    assert "1 of 2 jobs succeeded; failed: bad" in backend.cli("wait", "good", "bad", code=1).stderr

    backend.cli("delete", "-l", "sweep=lr")
    assert [each.name for each in backend.client.list()] == ["other"]
