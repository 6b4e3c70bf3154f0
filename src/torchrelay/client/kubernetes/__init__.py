"""The Kubernetes backend, and the client's other requests to a cluster."""
