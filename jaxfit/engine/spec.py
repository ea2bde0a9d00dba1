"""What a kernel is compiled for, and what it is told at each call."""

import math
from typing import Any, NamedTuple

from jaxfit.engine.plan import MANY_PARAMS, Plan
from jaxfit.model.curves import Curve
from jaxfit.solvers.objectives import SHAPES


class Spec(NamedTuple):
    """Everything that a compilation depends on."""

    curve: Curve
    n_params: int
    free: tuple[int, ...]
    moving: int | None
    loss: str
    sigma_rank: int  # 0 for none, 1 for shared, 2 for one per fit
    bounded: bool
    plan: Plan
    precisions: tuple[str, ...]  # of the stages; the last is judged
    evaluations: int | None = None  # fixed for a GPU

    @property
    def light(self) -> bool:
        """Whether XLA's full optimisation would only delay the first call."""
        return not self.plan.lanes or len(self.free) >= MANY_PARAMS

    @property
    def n_moving(self) -> int:
        return len(self.free) if self.moving is None else self.moving

    @property
    def n_settings(self) -> int:
        """Values for each fit: its parameters, any bounds, and a robust loss's scale."""
        return self.n_params + 2 * len(self.free) * self.bounded + (self.loss in SHAPES)


class Control(NamedTuple):
    """What may change between calls of a kernel. It travels as one vector, ahead of the numbers."""

    count: Any  # of fits in the chunk
    n_points: Any
    rough_steps: Any = 0  # in the stage before the last
    steps: Any = 0  # in the last stage
    budget: Any = 0  # in both together
    patience: Any = 0  # a tile moves on once no more than this many of its fits are unfinished
    tol: Any = 0.0
    damping: Any = 0.0
    known_variance: Any = math.inf
    one: Any = 1.0
