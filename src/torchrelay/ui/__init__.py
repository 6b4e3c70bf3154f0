"""The pages: a job's history as one file, and the dashboard that `torchrelay ui` serves."""
