"""Text from jobs and clusters, made safe to show."""


def printable(text: str) -> str:
    """Whatever a terminal would act on is spelled out, as in a Python literal."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)
