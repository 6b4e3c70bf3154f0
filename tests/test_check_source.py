"""The lint script finds each way to test for a dialect or to parse one of our messages."""

import pytest

from scripts.check_source import violations

MESSAGE = 'def fail(name):\n    return f"job {name} ran past its deadline"\nTAIL = "and then"\n'


def check(root, path, code):
    for name, text in {"plan/messages.py": MESSAGE, path: code}.items():
        file = root / "torchrelay" / name
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)
    return violations(root)


@pytest.mark.parametrize(
    ("code", "allowed_in"),
    [
        ("if job.kubedl: pass", "dialects/kubedl/a.py"),
        ("from torchrelay.dialects.kubedl import GROUP", "dialects/registry.py"),
        ("from torchrelay.dialects import kubedl as other", "plan/kubedl/a.py"),
        ('job.api_version.startswith("training.kubedl.io")', "dialects/kubedl/a.py"),
        ('"past its deadline" in message', "explain/failure.py"),
        ("from torchrelay.plan.messages import TAIL; message.split(TAIL)", "explain/failure.py"),
        ('message.endswith(("x", "its deadline"))', "explain/failure.py"),
        (r'PATTERN = r"job (\S+) ran past"; re.search(PATTERN, message)', "protocol/log_markers.py"),
    ],
)
def test_a_violation_is_reported_except_where_it_is_allowed(tmp_path, code, allowed_in):
    [violation] = check(tmp_path / "one", "client/a.py", code)
    assert violation.startswith("torchrelay/client/a.py:1: ")
    assert check(tmp_path / "other", allowed_in, code) == []


@pytest.mark.parametrize(
    "code", ["if job.trainer: pass", "from torchrelay.dialects import trainer", 'dialect.KIND == "TrainJob"']
)
def test_only_its_own_package_of_the_planner_knows_of_train_jobs(tmp_path, code):
    [violation] = check(tmp_path / "one", "plan/supervised/a.py", code)
    assert violation.startswith("torchrelay/plan/supervised/a.py:1: ")
    assert check(tmp_path / "other", "plan/trainer/a.py", code) == []


def test_another_programs_message_may_be_parsed(tmp_path):
    assert check(tmp_path, "client/a.py", '"untolerated taint" in message') == []
