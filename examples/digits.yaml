# Two ranks that train examples/digits.py. Apply it from the root of the checkout to run it locally.
# For a cluster, name an image that has torch, scikit-learn and the script in its working folder.
apiVersion: kubeflow.org/v1
kind: PyTorchJob
metadata:
  name: digits
spec:
  pytorchReplicaSpecs:
    Master:
      replicas: 1
      restartPolicy: Never
      template: &pod
        spec:
          containers:
            - name: pytorch
              image: example.com/digits:1
              command: [python, examples/digits.py, --backend, gloo]
    Worker:
      replicas: 1
      restartPolicy: Never
      template: *pod
