"""Run plans as processes on this machine: a supervisor for each job, and a shim for each container."""
