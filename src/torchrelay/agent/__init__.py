"""The process that runs in a supervised job's container: it starts ranks, reports on them and cleans up.

Standard library only, and Python 3.8, so that it runs on any image's Python. `forkserver` runs in a process
of its own, and `rank` and most of `drill` run inside each rank.
"""
