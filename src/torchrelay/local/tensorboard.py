"""Run a local job's TensorBoard on loopback, as a pod that outlasts the training."""

import os
import uuid
from collections.abc import Callable

from torchrelay.local.host import reserve_port
from torchrelay.local.pod import LocalPod
from torchrelay.local.shim import ProcessSpec
from torchrelay.local.store import JobDirectory
from torchrelay.model.job import MAIN_CONTAINER, Job
from torchrelay.model.pod import Deployment
from torchrelay.plan.render.common import LOOPBACK, owned_metadata


class TensorBoard:
    def __init__(
        self, job: Job, logdir: str, job_dir: JobDirectory, lock: int, on_change: Callable[[], None]
    ) -> None:
        self._port = reserve_port()
        port = self._port.getsockname()[1]
        self.url = f"http://{LOOPBACK}:{port}"
        # Its fast loader is a second server, which listens on a port of its own choosing.
        command = [
            "tensorboard",
            f"--logdir={logdir}",
            f"--host={LOOPBACK}",
            f"--port={port}",
            "--load_fast=false",
        ]
        metadata = owned_metadata(job, job.tensorboard_name, {}) | {"uid": str(uuid.uuid4())}
        self._pod = LocalPod(
            {"metadata": metadata, "spec": {"restartPolicy": "Always"}},
            {MAIN_CONTAINER: ProcessSpec(command, dict(os.environ), str(job_dir.path))},
            grace_seconds=0,
            predecessors=0,
            job_dir=job_dir,
            lock=lock,
            on_change=on_change,
        )

    @property
    def alive(self) -> bool:
        """Whether its pod exists.

        One that could not start counts too, so that it is not created again and again.
        """
        return not self._pod.gone

    def observe(self) -> Deployment:
        return Deployment(metadata=self._pod.observe().metadata)

    def stop(self) -> None:
        if not self.observe().metadata.deleting:
            self._pod.delete()
            self._port.close()
