"""Completion, in a real bash."""

import os
import shutil
from pathlib import Path

import pexpect
import pytest

from tests.support.backends import ARENA


@pytest.mark.skipif(not shutil.which("bash"), reason="needs bash")
def test_commands_flags_and_job_names_complete(blocks, local):
    local.submit("true", name="my-training")
    env = os.environ | {
        "PATH": f"{Path(ARENA).parent}{os.pathsep}{os.environ['PATH']}",
        "PS1": "ready> ",
        "TERM": "dumb",
    }
    bash = pexpect.spawn("bash", ["--norc"], env=env, timeout=60)
    try:
        bash.send(blocks.take())
        bash.sendline('eval "$(arena completion bash)"; echo LOA"DED"')
        bash.expect_exact("LOADED")
        for typed, completed in (
            ("torchrelay susp", "suspend"),
            ("arena logv", "logviewer"),
            ("arena submit pytorch --sync-m", "--sync-mode"),
            ("arena get my", "my-training"),
        ):
            bash.send(f"{typed}\t")
            bash.expect_exact(completed)
            bash.sendcontrol("u")
    finally:
        bash.close(force=True)
