"""The informers that cache jobs, their children and nodes."""
