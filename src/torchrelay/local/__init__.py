"""Carries plans out as processes on this machine: a supervisor for each job, a shim for each container."""
