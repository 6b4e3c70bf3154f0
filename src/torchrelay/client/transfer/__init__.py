"""`cp`: from a job's file system, or its output's URL, to this machine's."""

STAGING_PREFIX = ".torchrelay-cp-"
"""Starts the name of the folder that holds an unfinished copy."""
