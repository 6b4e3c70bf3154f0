"""Parses the job's command into the command line and environment of each rank."""
