"""`trainer.kubeflow.org/v1alpha1` TrainJob, and the names that its SDK and Kueue look for.

A TrainJob becomes a `Job` together with its runtime. Its status is Kubeflow's, so ours lies in a PyTorchJob
that it owns: `backing` joins the two into one manifest.
"""

GROUP = "trainer.kubeflow.org"
VERSION = "v1alpha1"
API_VERSION = f"{GROUP}/{VERSION}"
KIND = "TrainJob"
PLURAL = "trainjobs"

CLUSTER_RUNTIME = "ClusterTrainingRuntime"
NAMESPACED_RUNTIME = "TrainingRuntime"
RUNTIME_KINDS = (CLUSTER_RUNTIME, NAMESPACED_RUNTIME)
JOBSET_API_VERSION = "jobset.x-k8s.io/v1alpha2"

OUR_MANAGER = f"{GROUP}/trainjob-controller"
KUEUE_MANAGER = "kueue.x-k8s.io/manager"
INVALID_REASON = "InvalidTrainJob"

NODE = "node"
"""The trainer's container."""
PORT = 29500
RANK_VARIABLES = ("PET_NNODES", "PET_NPROC_PER_NODE", "PET_NODE_RANK", "PET_MASTER_ADDR", "PET_MASTER_PORT")

ROLE_LABEL = f"{GROUP}/trainjob-ancestor-step"
JOBSET_LABEL = "jobset.sigs.k8s.io/jobset-name"
REPLICATED_JOB_LABEL = "jobset.sigs.k8s.io/replicatedjob-name"
COMPLETION_INDEX = "batch.kubernetes.io/job-completion-index"

NODES_ANNOTATION = "torchrelay/nodes"
"""The size that `scale` has set, since `numNodes` is immutable."""
MIN_NODES_ANNOTATION = "torchrelay/min-nodes"
MAX_NODES_ANNOTATION = "torchrelay/max-nodes"


def host_name(job_name: str, replicated_job: str, index: int) -> str:
    """Return a pod's host name, as JobSet gives it."""
    return f"{job_name}-{replicated_job}-0-{index}"


def claim_name(job_name: str, template_name: str) -> str:
    return f"{template_name}-{job_name}"
