"""Starts a container's ranks and guarantees that none of their processes outlives them.

Standard library only, and Python 3.8: an agent must be able to run on any image's Python.
"""
