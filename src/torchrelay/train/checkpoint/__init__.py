"""What a checkpoint holds, when one is saved, and which one a job resumes from."""
