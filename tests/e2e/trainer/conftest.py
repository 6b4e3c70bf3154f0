import os

import pytest
from kubeflow.trainer import KubernetesBackendConfig, TrainerClient

from torchrelay.dialects.trainer.runtimes import TORCH_DISTRIBUTED, main_container


@pytest.fixture
def sdk(cluster):
    [stock] = TORCH_DISTRIBUTED["spec"]["template"]["spec"]["replicatedJobs"]
    cluster.lab.image(main_container(stock)["image"])
    config = KubernetesBackendConfig(config_file=os.environ["KUBECONFIG"], namespace=cluster.namespace)
    return TrainerClient(config)
