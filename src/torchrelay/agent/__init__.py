"""Starts a pod's ranks when it is told to, reports on them, and lets none of their processes outlive them.

Standard library only, and Python 3.8: an agent must be able to run on any image's Python.
The modules here run in the agent, those in `warm` in the template, and those in `rank` in every rank.
"""
