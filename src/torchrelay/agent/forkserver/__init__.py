"""The template: a process on the command's Python that makes the slow imports once, and forks ranks.

A fork must behave as a cold start would. Where that is in doubt, ranks start cold and the status says why.
"""


class ColdStartRequired(Exception):
    """The text says why, for the job's status."""
