"""The miniature cluster, for TrainJobs: initializers run until told, and the published status is kept."""

from msgspec.structs import replace

from tests.plan.supervised.world import World
from tests.support.train_jobs import (
    WORKSPACE,
    claim_policy,
    counted,
    joined,
    replicated_job,
    runtime,
    train_job,
)
from torchrelay import plan
from torchrelay.model import pod as model
from torchrelay.model.meta import Meta
from torchrelay.model.patch import merge_patch

DATASET, MODEL = "dataset-initializer", "model-initializer"
COMMAND = ["torchrun", "train.py"]


def with_initializers(*, batch=None, tries=None, **jobset):
    fields = {"volumeMounts": [WORKSPACE], "batch": tries and {"backoffLimit": tries - 1}}
    return runtime(
        replicated_job(DATASET, **fields),
        replicated_job(MODEL, after=[DATASET], **fields),
        replicated_job(after=[DATASET, MODEL], volumeMounts=[WORKSPACE], batch=batch),
        volumeClaimPolicies=[claim_policy()],
        **jobset,
    )


def manifest(its_runtime=None, nodes=2, **fields):
    return joined(train_job(trainer={"command": COMMAND, "numNodes": nodes}, **fields), its_runtime)


def job_of(pod):
    return pod.manifest["metadata"]["labels"]["jobset.sigs.k8s.io/replicatedjob-name"]


class TrainJobWorld(World):
    def __init__(self, *arguments, **options):
        self.created = {}
        super().__init__(*arguments, **options)

    @property
    def published(self):
        return self.job.published_status

    @property
    def conditions(self):
        return [(each["type"], each["reason"]) for each in self.published.get("conditions", ())]

    def counted(self, state):
        return counted(self.published, state)

    def pods_of(self, name):
        return [pod for pod in self.pods.values() if job_of(pod) == name]

    def finish(self, name, code=0):
        self.end_pod(self.pods_of(name)[-1], code)
        return self.settle()

    def services(self):
        names = (name for name, each in self.created.items() if each["kind"] == "Service")
        return [model.Service(metadata=Meta(name=name)) for name in names]

    def edit(self, manifest):
        published = self.published
        super().edit(manifest)
        self.job = replace(self.job, published_status=published)

    def kubelet(self, pod):
        super().kubelet(pod)
        if job_of(pod) != "node":
            pod.agent = None

    def carry_out(self, action):
        match action:
            case plan.PatchJob({"status": patch}):
                self.job = replace(self.job, published_status=merge_patch(self.published, patch))
            case plan.CreateChild(child):
                self.created[child["metadata"]["name"]] = child
            case plan.DeleteChild(model.Service() as service):
                self.created.pop(service.name, None)
            case plan.PatchChild(seen, patch) if (
                pod := self.pods.get(seen.name)
            ) and pod.uid == seen.metadata.uid:
                pod.manifest = merge_patch(pod.manifest, patch)
        super().carry_out(action)
