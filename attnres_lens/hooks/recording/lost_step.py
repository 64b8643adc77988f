"""Why a step can have no record although nothing is wrong with the recorder's set-up."""


class LostStep(Exception):
    """The loop did something, such as failing halfway, after which the step's numbers cannot be known."""


def describe_fault(fault: BaseException) -> str:
    """Return the reason that a warning gives."""
    return str(fault) if isinstance(fault, LostStep) else f"{type(fault).__name__}: {fault}"
