"""Read jobs' logs, the same way on both backends.

`containers` returns a container's output as it was written, and `ranks` the lines of any ranks and attempts.
"""
