# Written by scripts/chart.py from src/torchrelay/install. Change that, and run 'make chart'.
apiVersion: v2
name: torchrelay
description: The operator of Kubeflow's and KubeDL's PyTorchJobs, and of TrainJobs.
version: "0.1.0"
appVersion: "0.1.0"
