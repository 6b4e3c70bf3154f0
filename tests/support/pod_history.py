"""Count the pods that a namespace has had, including those that are gone."""

import json
import threading
from collections import Counter
from contextlib import closing, suppress

from tests.lab import BASE_IMAGE
from tests.support import until
from torchrelay.kube import Api, KubeError, find_config
from torchrelay.kube.resources import PODS


class PodHistory:
    """Watches from its creation on, as the API server keeps too few events to be asked afterwards."""

    def __init__(self, cluster):
        self._request = cluster.lab.request
        self._path = PODS.path(cluster.namespace)
        self._names = {}
        version = self._request("GET", self._path)["metadata"]["resourceVersion"]
        params = {"watch": "true", "resourceVersion": version, "timeoutSeconds": "300"}
        threading.Thread(target=self._watch, args=(Api(find_config()), params), daemon=True).start()

    def created(self):
        """Return how many pods of each name there have been. A marker pod proves that none was missed."""
        spec = {"containers": [{"name": "none", "image": BASE_IMAGE}], "schedulingGates": [{"name": "never"}]}
        marker = self._request("POST", self._path, {"metadata": {"generateName": "marker-"}, "spec": spec})
        self._request("DELETE", f"{self._path}/{marker['metadata']['name']}")
        until(lambda: marker["metadata"]["uid"] in self._names, "the watch to show the marker pod")
        return Counter(name for name in list(self._names.values()) if not name.startswith("marker-"))

    def _watch(self, api, params):
        rest = b""
        with closing(api), suppress(KubeError):  # The cluster may end before the watch does.
            for chunk in api.stream(self._path, params=params):
                *lines, rest = (rest + chunk).split(b"\n")
                for line in lines:
                    metadata = json.loads(line)["object"]["metadata"]
                    self._names[metadata["uid"]] = metadata["name"]
