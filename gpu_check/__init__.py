"""`make gpu-check`: run local jobs on one real GPU, through the command line, and check how they recover.

This package needs only the standard library, so that it can say what else a machine lacks.
"""
