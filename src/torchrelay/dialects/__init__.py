"""The ways to write a job, each turned into the one `Job`."""
