"""Forwards the ranks' output to the pod's log, and their TensorBoard files to TensorBoard's pod."""
