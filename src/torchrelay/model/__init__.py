"""Typed jobs, pods and status, and the checks that any input must pass."""
