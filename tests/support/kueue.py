"""Kueue's part, with the edits that v0.19.2 was seen to make to a job and to its Workload."""

import copy

from tests.support.backends import api_path
from torchrelay.model.patch import merge_patch, replacing_patch

VERSION = "kueue.x-k8s.io/v1beta2"
TOLERATION = {"effect": "NoSchedule", "key": "pool", "operator": "Exists"}
NODE_SELECTOR = {"kubernetes.io/os": "linux"}
SHORTAGE = "couldn't assign flavors to pod set worker: insufficient unused quota for memory in flavor a"

_ANYTHING = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
WORKLOADS = {
    "apiVersion": "apiextensions.k8s.io/v1",
    "kind": "CustomResourceDefinition",
    "metadata": {"name": "workloads.kueue.x-k8s.io"},
    "spec": {
        "group": "kueue.x-k8s.io",
        "scope": "Namespaced",
        "names": {"kind": "Workload", "plural": "workloads"},
        "versions": [{"name": "v1beta2", "served": True, "storage": True, "schema": _ANYTHING}],
    },
}


def submitted(manifest):
    """In a queue, and suspended as by the webhook."""
    labels = {"kueue.x-k8s.io/queue-name": "team"}
    return merge_patch(manifest, {"metadata": {"labels": labels}, "spec": {"runPolicy": {"suspend": True}}})


def admitted(manifest, *, topology=False):
    manifest = copy.deepcopy(merge_patch(manifest, {"spec": {"runPolicy": {"suspend": False}}}))
    for name, role in manifest["spec"]["pytorchReplicaSpecs"].items():
        labels = {"cluster-queue-name": "a", "local-queue-name": "team", "podset": name.lower()}
        annotations = {"workload": "pytorchjob-train-ceeb4"}
        tolerations = [*role["template"]["spec"].get("tolerations", ()), TOLERATION]
        spec = {"nodeSelector": NODE_SELECTOR, "tolerations": tolerations}
        if topology:
            annotations["podset-unconstrained-topology"] = "true"
            spec["schedulingGates"] = [{"name": "kueue.x-k8s.io/topology"}]
        metadata = {
            kind: {f"kueue.x-k8s.io/{key}": value for key, value in marks.items()}
            for kind, marks in (("labels", labels), ("annotations", annotations))
        }
        role["template"] = merge_patch(role["template"], {"metadata": metadata, "spec": spec})
    return manifest


def stopped(manifest, as_submitted):
    """Suspended, with those parts of its templates restored that an admission changes."""
    manifest = copy.deepcopy(merge_patch(manifest, {"spec": {"runPolicy": {"suspend": True}}}))
    for name, role in manifest["spec"]["pytorchReplicaSpecs"].items():
        old = as_submitted["spec"]["pytorchReplicaSpecs"][name]["template"]
        placement = ("nodeSelector", "tolerations", "schedulingGates")
        spec = {key: value for key, value in role["template"]["spec"].items() if key not in placement}
        spec |= {key: old["spec"][key] for key in placement if key in old["spec"]}
        role["template"] = {"metadata": old.get("metadata", {}), "spec": spec}
    return manifest


class Workload:
    """Of a job on the test cluster. It starts out pending."""

    def __init__(self, cluster, name="train", kind="pytorchjobs"):
        self._request = cluster.lab.request
        self._job = f"{api_path(kind, cluster.namespace)}/{name}"
        self._submitted = self._request("GET", self._job)
        self.name = f"{kind.removesuffix('s')}-{name}-ceeb4"
        workloads = f"/apis/{VERSION}/namespaces/{cluster.namespace}/workloads"
        self._path = f"{workloads}/{self.name}"
        labels = {"kueue.x-k8s.io/job-uid": self._submitted["metadata"]["uid"]}
        workload = {
            "apiVersion": VERSION,
            "kind": "Workload",
            "metadata": {"name": self.name, "labels": labels},
            "spec": {"active": True, "queueName": "team"},
        }
        self._request("POST", workloads, workload)
        self._set_status(None, ("QuotaReserved", "False", "Pending", SHORTAGE))

    @property
    def is_active(self):
        return self._request("GET", self._path)["spec"]["active"]

    def deactivate(self):
        self._request("PATCH", self._path, {"spec": {"active": False}})

    def admit(self):
        self._set_status(
            {"clusterQueue": "a"},
            ("QuotaReserved", "True", "QuotaReserved", "Quota reserved in ClusterQueue a"),
            ("Admitted", "True", "Admitted", "The workload is admitted"),
        )
        self._edit_job(admitted)

    def stop(self):
        self._edit_job(lambda job: stopped(job, self._submitted))

    def release(self, reason, message):
        """What follows `stop` once no pod is active."""
        self._set_status(
            None,
            ("QuotaReserved", "False", "Pending", message),
            ("Evicted", "True", reason, message),
            ("Admitted", "False", "NoReservation", "The workload has no reservation"),
            ("Requeued", "False", reason, message),
            ("PodsReady", "False", "WaitForStart", "Not all pods are ready or succeeded"),
        )

    def _set_status(self, admission, *rows):
        conditions = [dict(zip(("type", "status", "reason", "message"), row, strict=True)) for row in rows]
        self._request("PATCH", self._path, {"status": {"admission": admission, "conditions": conditions}})

    def _edit_job(self, edit):
        job = self._request("GET", self._job)
        self._request("PATCH", self._job, replacing_patch(job, edit(job)))
