"""The default sync container's script, with real git."""

import os
import subprocess

import pytest

from tests.support.sync_servers import commit, git, guarded_http
from torchrelay.dialects.expansion import expand
from torchrelay.jobspec.sync import git_command


@pytest.fixture
def origin(tmp_path):
    repository = tmp_path / "origin"
    commit(repository, {"file": "first"})
    git(repository, "tag", "v1")
    git(repository, "checkout", "--quiet", "-b", "topic")
    commit(repository, {"file": "topic"})
    git(repository, "checkout", "--quiet", "main")
    commit(repository, {"file": "latest"})
    return repository


def sync(repository, root, code=0, **variables):
    env = {
        f"GIT_SYNC_{key.upper()}": str(value)
        for key, value in {"repo": repository, "root": root, "dest": "r", **variables}.items()
    }
    command = [expand(word, env) for word in git_command()]
    done = subprocess.run(command, env=os.environ | env, cwd=root, capture_output=True, text=True)
    assert done.returncode == code, done.stderr
    return done


@pytest.mark.parametrize(
    ("variables", "content", "commits"),
    [
        ({}, "latest", 2),
        ({"branch": "topic"}, "topic", 2),
        ({"depth": 1}, "latest", 1),
        ({"rev": "v1"}, "first", 1),
        ({"rev": "v1", "depth": 1, "timeout": 60}, "first", 1),
    ],
)
def test_branch_revision_and_depth(origin, tmp_path, variables, content, commits):
    sync(origin.as_uri(), tmp_path, **variables)
    assert (tmp_path / "r/file").read_text() == content
    assert git(tmp_path / "r", "rev-list", "--count", "HEAD") == str(commits)


def test_a_commit_by_its_short_hash_and_a_second_run(origin, tmp_path):
    sync(origin.as_uri(), tmp_path)
    sync(origin.as_uri(), tmp_path, rev=git(origin, "rev-parse", "--short", "topic"), permissions="0750")
    assert (tmp_path / "r/file").read_text() == "topic"
    assert (tmp_path / "r/file").stat().st_mode & 0o777 == 0o750


def test_a_password_and_submodules(origin, tmp_path):
    password = "p w\"'$(x)`y`%s\\"
    commit(tmp_path / "library", {"helper": "shared"})
    git(origin, "submodule", "--quiet", "add", "../library/.git", "library")
    git(origin, "config", "--file=.gitmodules", "submodule.library.url", "../../library/.git")
    commit(origin, {})
    with guarded_http("127.0.0.1", tmp_path, "ada", password) as address:
        url = f"http://{address}/origin/.git"
        sync(url, tmp_path, code=1, username="ada", password="wrong")
        sync(url, tmp_path, username="ada", password=password, submodules="off")
        assert not (tmp_path / "r/library/helper").exists()
        done = sync(url, tmp_path, username="ada", password=password)
    assert (tmp_path / "r/library/helper").read_text() == "shared"
    assert password not in done.stdout + done.stderr + (tmp_path / "r/.git/config").read_text()


def test_failures_are_tried_again_as_often_as_allowed(tmp_path):
    assert (
        sync(tmp_path / "missing", tmp_path, code=1, max_sync_failures=2, wait=0).stderr.count("fatal:") == 3
    )


@pytest.mark.parametrize(
    "variables",
    [
        {"repo": "--upload-pack=touch pwned"},
        {"repo": "ext::sh -c touch% pwned"},
        {"repo": "$(touch pwned)"},
        {"repo": "x; touch pwned"},
        {"branch": "$(touch pwned)"},
        {"rev": "--upload-pack=touch pwned"},
        {"depth": "1 --upload-pack=touch pwned"},
    ],
)
def test_no_value_is_ever_an_option_or_a_command(origin, tmp_path, variables):
    sync(origin.as_uri(), tmp_path, code=1, **variables)
    assert not list(tmp_path.rglob("pwned"))
