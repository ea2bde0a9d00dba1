"""What a kernel is compiled for, and what it is told at each call."""

from typing import Any, NamedTuple

from jaxfit.engine.plan import Plan
from jaxfit.model.curves import Curve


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


class Control(NamedTuple):
    """What may change between calls of a kernel. It travels as one vector, ahead of the numbers."""

    count: Any  # of fits in the chunk
    n_points: Any
    rough_steps: Any  # in the stage before the last
    steps: Any  # in the last stage
    budget: Any  # in both together
    patience: Any  # a tile moves on once no more than this many of its fits are unfinished
    tol: Any
    damping: Any
    known_variance: Any
    one: Any = 1.0
