"""What passes between a rank, its agent and the coordinator.

Standard library only, and Python 3.8: this runs on any image's Python.
"""
