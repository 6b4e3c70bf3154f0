"""A misspelt annotation of ours is refused by the client, and harms no stored job."""

import json

import pytest

from tests.support.backends import refusal
from tests.support.manifests import job, role
from torchrelay.client.local.backend import LocalBackend
from torchrelay.model.errors import InvalidJob
from torchrelay.model.validation import KNOWN_ANNOTATIONS, check_annotations


@pytest.mark.parametrize(
    ("key", "advice"),
    [
        ("torchrelay/supervised", "did you mean 'torchrelay/supervise'?"),
        ("torchrelay/hang_after", "did you mean 'torchrelay/hang-after'?"),
        ("torchrealy/save-grace", "did you mean 'torchrelay/save-grace'?"),
        ("torchrelay.io/supervise", "did you mean 'torchrelay/supervise'?"),
        ("torchrelay/retries", "use one of supervise, lost-after"),
    ],
)
def test_the_nearest_name_is_suggested(key, advice):
    with pytest.raises(InvalidJob) as caught:
        check_annotations([*KNOWN_ANNOTATIONS, "example.com/output", "output", key])
    assert str(caught.value).startswith(f"metadata.annotations.{key}: unknown annotation; {advice}")


def test_a_new_one_is_refused_and_a_stored_one_changes_nothing(local):
    manifest = job(master=role(["sleep", "600"]), annotations={"torchrelay/hang-afer": "1m"})
    assert "'torchrelay/hang-after'?" in refusal("apply", "-f", "-", input=json.dumps(manifest))

    manifest["metadata"]["namespace"] = "default"
    LocalBackend().create(manifest)
    local.until_state("Running")
    with pytest.raises(InvalidJob, match="torchrelay/preload"):
        local.client.patch("train", {"metadata": {"annotations": {"torchrelay/prelod": "timm"}}})
    local.client.suspend("train")
    local.until_state("Suspended")
