"""Errors that users see. Each reads as one line: the cause, then what to do."""


class TorchrelayError(Exception):
    """Base of every error that the client raises."""


class InvalidJob(TorchrelayError):
    """The job cannot work as written. Only an edit can fix it."""

    def __init__(self, field: str, problem: str, source: str = "") -> None:
        super().__init__(field, problem, source)
        self.field = field
        self.problem = problem
        self.source = source

    def __str__(self) -> str:
        return ": ".join(part for part in (self.source, self.field, self.problem) if part)

    def found_in(self, source: str) -> "InvalidJob":
        return InvalidJob(self.field, self.problem, source)


class InvalidArguments(InvalidJob):
    """All that is wrong with a submission's arguments."""

    def __init__(self, problems: list[InvalidJob]) -> None:
        super().__init__(problems[0].field, problems[0].problem)
        self.args = (problems,)
        self.problems = problems

    def __str__(self) -> str:
        return ". ".join(map(str, self.problems))


class NotFound(TorchrelayError):
    """The job, pod or container does not exist."""


class JobNotFound(NotFound):
    def __init__(self, namespace: str, name: str) -> None:
        # Arena's Python SDK recognises this error by its exact text.
        super().__init__(
            f"Not found training job {name} in namespace {namespace},please use 'arena submit' to create it."
        )


class JobExists(TorchrelayError):
    def __init__(self, name: str) -> None:
        # Arena's Python SDK recognises this error by its exact text.
        super().__init__(f"the job {name} is already exist, please delete it first.")


class WaitTimeout(TorchrelayError, TimeoutError):
    """The job had not finished when the time ran out. It is still there."""
