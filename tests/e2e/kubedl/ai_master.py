"""An AIMaster that knows KubeDL's annotations and nothing of torchrelay.

It asks the trainers to save through a file, and completes the round once the test has opened its gate.
"""

import json
import os
import ssl
import sys
import time
import urllib.request
from pathlib import Path

ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")
SERVER = f"https://{os.environ['KUBERNETES_SERVICE_HOST']}:{os.environ['KUBERNETES_SERVICE_PORT']}"
JOBS = (
    f"{SERVER}/apis/training.kubedl.io/v1alpha1/namespaces/{(ACCOUNT / 'namespace').read_text()}/pytorchjobs"
)
TLS = ssl.create_default_context(cafile=ACCOUNT / "ca.crt")


def job(annotations=None):
    request = urllib.request.Request(
        f"{JOBS}/{sys.argv[1]}",
        json.dumps({"metadata": {"annotations": annotations}}).encode() if annotations else None,
        {
            "Authorization": f"Bearer {(ACCOUNT / 'token').read_text()}",
            "Content-Type": "application/merge-patch+json",
        },
        method="PATCH" if annotations else "GET",
    )
    with urllib.request.urlopen(request, context=TLS) as answer:
        return json.load(answer)["metadata"]


job({"aimaster": "ready"})
completed = None
while True:
    time.sleep(0.2)
    metadata = job()
    request = json.loads(metadata["annotations"].get("kubedl.io/ckpt-requested-version", "{}"))
    version = request.get("version", 0)
    assert version <= metadata["generation"], "a version never exceeds the generation"
    if request.get("status") == "InProgress" and version != completed:
        Path(f"save-{version}").touch()
        if Path(f"saved-{version}").exists() and Path(f"complete-{version}").exists():
            done = {"version": version, "status": "Succeeded", "context": "saved on request"}
            job({"kubedl.io/ckpt-completed-version": json.dumps(done)})
            completed = version
