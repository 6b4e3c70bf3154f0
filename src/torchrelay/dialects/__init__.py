"""The PyTorchJob APIs of Kubeflow and KubeDL, each read into the one `Job`. Start at `base`."""
