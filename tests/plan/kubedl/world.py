"""The miniature cluster, with what KubeDL's jobs need: generations, finalizers, services and plain pods."""

from tests.plan.supervised.world import World
from tests.support.kubedl import ELASTIC, READY, completion, kubedl_job, open_request
from tests.support.manifests import role
from torchrelay import plan
from torchrelay.model.meta import Meta
from torchrelay.model.patch import merge_patch
from torchrelay.model.pod import Pod, Service
from torchrelay.plan.render import render_service


def elastic(workers=2, *, ai_master=True, agents=True, annotations=None, **spec):
    command = ["python", "train.py"] if agents else None
    return kubedl_job(
        ai_master=role(None, policy="Never") if ai_master else None,
        master=role(command),
        worker=role(command, workers),
        annotations=ELASTIC | READY | (annotations or {}),
        **spec,
    )


class KubeDLWorld(World):
    def __init__(self, manifest, ranks_per_pod=1):
        self.stored = merge_patch(manifest, {"metadata": {"generation": 1}})
        self.service = None
        super().__init__(self.stored, ranks_per_pod)

    @property
    def annotations(self):
        return self.stored["metadata"]["annotations"]

    @property
    def generation(self):
        return self.stored["metadata"]["generation"]

    def named(self, replica):
        return self.pods[f"train-{replica}"]

    def uids(self):
        return {name.removeprefix("train-"): pod.uid for name, pod in self.pods.items()}

    def patch(self, patch):
        patched = merge_patch(self.stored, patch)
        if patched["spec"] != self.stored["spec"]:
            patched = merge_patch(patched, {"metadata": {"generation": self.generation + 1}})
        self.stored = patched
        super().edit(patched)
        return self

    def annotate(self, annotations):
        return self.patch({"metadata": {"annotations": annotations}})

    def resize(self, workers):
        return self.patch({"spec": {"pytorchReplicaSpecs": {"Worker": {"replicas": workers}}}})

    def complete(self, status="Succeeded"):
        return self.annotate(completion(open_request(self.annotations), status))

    def services(self):
        return (
            [
                Service(
                    metadata=Meta(
                        name=self.service["metadata"]["name"], labels=self.service["metadata"]["labels"]
                    )
                )
            ]
            if self.service
            else []
        )

    def carry_out(self, action):
        match action:
            case plan.PatchJob(patch):
                self.patch(patch)
            case plan.CreateService(replica):
                self.service = render_service(self.job, replica)
            case plan.PatchChild(Service(), patch) if self.service:
                self.service = merge_patch(self.service, patch)
            case plan.DeleteChild(Service()):
                self.service = None
            case plan.PatchChild(Pod() as seen, patch) if pod := self._find(seen):
                pod.manifest = merge_patch(pod.manifest, patch)
            case plan.RemoveFinalizer(seen, finalizer) if pod := self._find(seen):
                pod.manifest = merge_patch(
                    pod.manifest, {"metadata": {"finalizers": [*set(pod.finalizers) - {finalizer}]}}
                )
                if pod.deleting and (pod.exit or not pod.node):
                    self.remove(pod)
        super().carry_out(action)

    def kubelet(self, pod):
        if "torchrelay/coordinator" in pod.manifest["metadata"]["labels"] or not pod.node or pod.cut_off:
            super().kubelet(pod)
        elif pod.deleting:
            self.end_pod(pod, 143)
            self.remove(pod)
        elif pod.phase == "Pending":
            pod.is_waiting = not self._has_master(pod)
            if not pod.is_waiting:
                pod.phase, pod.started_with = "Running", pod.world_size

    def _has_master(self, pod):
        """What master-waiter waits for."""
        if all(each["name"] != "master-waiter" for each in pod.manifest["spec"].get("initContainers", ())):
            return True
        return self.service and any(
            each.phase == "Running"
            and not each.deleting
            and self.service["spec"]["selector"].items() <= each.manifest["metadata"]["labels"].items()
            for each in self.pods.values()
        )

    def _find(self, seen):
        pod = self.pods.get(seen.name)
        return pod if pod and pod.uid == seen.metadata.uid else None
