"""Why a step can have no record although nothing is wrong with the recorder's set-up."""


class LostStep(Exception):
    """The loop did something, such as failing halfway, after which the step's numbers cannot be known."""


class OtherRankFailed(LostStep):
    """A message that was needed will not come. The reason names the rank where the trouble began."""


def describe_fault(fault: BaseException) -> str:
    """Return the reason that a warning gives."""
    return str(fault) if isinstance(fault, LostStep) else f"{type(fault).__name__}: {fault}"
