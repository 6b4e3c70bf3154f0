"""The training process's collectives, signal handling, random state and progress reports."""
