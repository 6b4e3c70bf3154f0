"""Inject real faults into a script's job, and check by its weights and data whether it resumes."""
