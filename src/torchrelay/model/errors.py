"""The errors that users see. Each message is one line: the cause, then what to do."""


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
        """Return a copy that names the file, or the place in it, that the job came from."""
        return InvalidJob(self.field, self.problem, source)


class InvalidArguments(InvalidJob):
    """A submission's options are invalid. `problems` lists every one."""

    def __init__(self, problems: list[InvalidJob]) -> None:
        super().__init__(problems[0].field, problems[0].problem)
        self.args = (problems,)
        self.problems = problems

    def __str__(self) -> str:
        return ". ".join(map(str, self.problems))


class NotFound(TorchrelayError):
    """The job, pod or container does not exist."""


class JobNotFound(NotFound):
    """No job of that name exists, or the user may not see it."""

    def __init__(self, namespace: str, name: str, command: str = "list") -> None:
        super().__init__(f"job {name} not found in namespace {namespace}; '{command}' shows the jobs there")
        self.namespace, self.name = namespace, name


class JobExists(TorchrelayError):
    """A job of that name exists already."""

    def __init__(self, name: str) -> None:
        super().__init__(f"Job {name} already exists. Delete it, or use another name.")
        self.name = name


class WaitTimeout(TorchrelayError, TimeoutError):
    """The job had not finished when the time ran out. It is still there."""
