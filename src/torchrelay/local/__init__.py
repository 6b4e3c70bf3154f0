"""Carries plans out as processes on this machine: a supervisor for each job, an agent for each pod."""
