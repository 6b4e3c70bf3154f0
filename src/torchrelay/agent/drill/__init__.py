"""The in-pod half of `torchrelay drill`: observes each rank's training."""
