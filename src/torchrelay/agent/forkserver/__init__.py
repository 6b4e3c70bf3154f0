"""The fork server: a process on the command's Python that does the slow imports once, and forks ranks.

A fork must behave as a cold start would. Where that is in doubt, ranks start cold and the status says why.
"""


class ColdStartRequired(Exception):
    """A fork would not behave like a cold start. The message says why, for the job's status."""
