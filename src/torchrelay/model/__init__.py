"""The typed job, pod and status that every other package works with, and their validation."""
