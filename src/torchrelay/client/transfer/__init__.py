"""Copy files to this machine from a job's file system, or from its output's URL."""
