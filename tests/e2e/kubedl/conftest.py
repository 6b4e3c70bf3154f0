"""A KubeDL job on the cluster, as its users see it."""

import json

import pytest

from tests.support import until
from tests.support.backends import api_path
from tests.support.kubedl import REQUESTED, SCALE_STATE, open_request


class Watched:
    def __init__(self, cluster):
        self.cluster = cluster

    @property
    def metadata(self):
        return self.cluster.objects("kubedljobs")["train"]["metadata"]

    def annotate(self, annotations):
        path = f"{api_path('kubedljobs', self.cluster.namespace)}/train"
        self.cluster.lab.request("PATCH", path, {"metadata": {"annotations": annotations}})

    def uids(self):
        return {
            name.removeprefix("train-"): pod["metadata"]["uid"]
            for name, pod in self.cluster.objects("pods").items()
        }

    def terminating(self):
        return {
            name
            for name, pod in self.cluster.objects("pods").items()
            if "deletionTimestamp" in pod["metadata"]
        }

    def until_requested(self):
        return until(lambda: open_request(self.metadata["annotations"]), "a request", 200)

    def until_scaled(self, version, outcome="Succeeded"):
        def is_done():
            metadata = self.metadata
            request = json.loads(metadata["annotations"].get(REQUESTED, "{}"))
            assert request.get("version", 0) <= metadata["generation"]
            is_closed = (request.get("version"), request.get("status")) == (version, outcome)
            return is_closed and metadata["annotations"][SCALE_STATE] == "done" and metadata

        assert until(is_done, f"round {version} to end", 200)["generation"] == version + 1
        until(lambda: not self.terminating(), "the victims to go")

    def until_events(self, *reasons):
        until(
            lambda: set(reasons) <= {reason for _, reason in self.cluster.event_reasons()},
            f"events {reasons}",
        )


@pytest.fixture
def watched(cluster):
    return Watched(cluster)
