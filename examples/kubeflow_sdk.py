"""Train examples/digits.py on two ranks through the Kubeflow SDK. Run it from the root of the checkout.

With no cluster configured, or with TORCHRELAY_LOCAL=1, the job runs on this machine.
"""

import sys

from kubernetes.client import V1Container, V1ObjectMeta, V1PodSpec, V1PodTemplateSpec

from kubeflow.pytorchjob import PyTorchJobClient, V1PyTorchJob, V1PyTorchJobSpec, V1ReplicaSpec

NAME = "digits-sdk"

trainer = V1Container(
    name="pytorch",
    image="example.com/digits:1",
    command=["python", "examples/digits.py", "--backend", "gloo"],
)
one_pod = V1ReplicaSpec(1, "Never", V1PodTemplateSpec(spec=V1PodSpec(containers=[trainer])))
spec = V1PyTorchJobSpec(pytorch_replica_specs={"Master": one_pod, "Worker": one_pod})

client = PyTorchJobClient()
client.create(V1PyTorchJob("kubeflow.org/v1", "PyTorchJob", V1ObjectMeta(name=NAME), spec))
try:
    client.wait_for_job(NAME, watch=True)
    client.get_logs(NAME, master=False)
    sys.exit(0 if client.is_job_succeeded(NAME) else 1)
finally:
    client.delete(NAME)
