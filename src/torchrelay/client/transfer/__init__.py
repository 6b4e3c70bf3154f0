"""Copy files to this machine from a job's file system, or from its output's URL."""

STAGING_PREFIX = ".torchrelay-cp-"
"""Starts the name of the directory that holds an unfinished copy."""
