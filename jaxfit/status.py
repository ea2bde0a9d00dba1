"""How a fit can end, and what to do about each ending."""

import enum


class FitWarning(UserWarning):
    """Some fits of a call did not succeed. `Fit.status` says which, and `Fit.message` why."""


class SlowModelWarning(UserWarning):
    """A model cannot be traced, so it is fitted on the host with finite differences."""


class Status(enum.IntEnum):
    """How a fit ended. Only `CONVERGED` is a success."""

    CONVERGED = 0
    UNDETERMINED = 1
    MAX_STEPS = 2
    STALLED = 3
    NOT_FINITE = 4
    TOO_FEW_POINTS = 5
    BAD_SIGMA = 6

    @property
    def message(self) -> str:
        """The cause and the remedy."""
        return _MESSAGES[self]

    def __str__(self) -> str:
        return self.name


_MESSAGES = {
    Status.CONVERGED: "Converged: no nearby parameters fit the data better.",
    Status.UNDETERMINED: (
        "The data do not determine every parameter: see which errors are infinite. "
        "Fix or remove one of those parameters, or try another start."
    ),
    Status.MAX_STEPS: (
        "The fit was still moving at its last step. Raise max_steps, start closer, "
        "or bound a parameter that is running away."
    ),
    Status.STALLED: (
        "No step improves the fit, yet this is not a smooth optimum: the model may have a jump, "
        "a plateau or the edge of its domain here. Try another start, leave p0 out, or add bounds."
    ),
    Status.NOT_FINITE: (
        "The data hold an infinity, or the model or the loss is not finite at the start. "
        "Leave such points out with where=, or change p0."
    ),
    Status.TOO_FEW_POINTS: (
        "There are fewer usable points than free parameters. Add points or fix parameters."
    ),
    Status.BAD_SIGMA: (
        "A sigma is zero, negative or not finite. Correct it, or leave the point out with where=."
    ),
}
