"""A function for Kubeflow's SDK that trains under a Session, and what its ranks note."""

import os
import signal

from kubeflow.trainer import CustomTrainer, options

from tests.support import until
from tests.support.backends import api_path
from tests.support.supervised import innermost_pid


def train(folder):
    import os
    import time
    from pathlib import Path

    import torch
    import torch.distributed as dist

    from torchrelay.train import Session

    dist.init_process_group("gloo")
    print(
        f"rank {dist.get_rank()} of {dist.get_world_size()} keeps $HOME, $(PET_NNODES), $$, `id` and a\\\\b"
    )
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    data = torch.utils.data.TensorDataset(torch.ones(2000, 4))
    attempt, ends = os.environ["TORCHRELAY_ATTEMPT"], torch.zeros(1)
    with Session(
        Path(folder, "saves"), model=model, optimizer=optimizer, save_every="1h", snapshot_budget=1
    ) as session:
        for _ in session.epochs(10):
            for (batch,) in session.batches(data, global_batch=2):
                optimizer.zero_grad()
                loss = model(batch).square().mean()
                loss.backward()
                optimizer.step()
                session.log(loss=loss.item())
                with Path(folder, "steps").open("a") as steps:
                    steps.write(f"{attempt} {dist.get_rank()} {session.step} {os.getpid()} {time.time()}\n")
                time.sleep(0.1)
                dist.all_reduce(ends.fill_(Path(folder, "end").exists()))
                if ends:
                    break
            if ends:
                break
    dist.destroy_process_group()


class SdkTraining:
    def __init__(self, sdk, cluster, *more_options, name="train"):
        self.cluster, self.name, folder = cluster, name, str(cluster.folder)
        container = options.ContainerPatch("node", volume_mounts=[{"name": "shared", "mountPath": folder}])
        pod = options.PodSpecPatch(
            volumes=[{"name": "shared", "hostPath": {"path": folder}}], containers=[container]
        )
        job = options.JobTemplatePatch(spec=options.JobSpecPatch(options.PodTemplatePatch(spec=pod)))
        jobset = options.JobSetTemplatePatch(
            spec=options.JobSetSpecPatch([options.ReplicatedJobPatch("node", job)])
        )
        sdk.train(
            trainer=CustomTrainer(train, {"folder": folder}, num_nodes=2),
            options=[
                options.Name(name),
                options.RuntimePatch(options.TrainingRuntimeSpecPatch(jobset)),
                *more_options,
            ],
        )

    @property
    def stored(self):
        return self.cluster.lab.request("GET", f"{api_path('trainjobs', self.cluster.namespace)}/{self.name}")

    def notes(self, attempt, rank=0):
        """Each step's number, process and time."""
        rows = (line.split() for line in self.cluster.lines("steps"))
        return [(int(row[2]), row[3], float(row[4])) for row in rows if row[:2] == [str(attempt), str(rank)]]

    def until_steps(self, attempt, count=5):
        until(lambda: len(self.notes(attempt, 1)) >= count, f"{count} steps of attempt {attempt}", 200)

    def lost_by(self, attempt):
        """How many of its steps the next attempt took again."""
        return self.notes(attempt)[-1][0] + 1 - self.notes(attempt + 1)[0][0]

    def kill_rank(self, attempt):
        pod = self.cluster.job(self.name).instances[1].pod
        inside = self.notes(attempt, 1)[-1][1]
        pids = self.cluster.lab.pids_of(pod.metadata.uid)
        os.kill(next(pid for pid in pids if innermost_pid(pid) == inside), signal.SIGKILL)
