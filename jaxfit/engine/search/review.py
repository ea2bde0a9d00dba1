"""Search the doubtful fits of a batch again, with rising effort, for as long as that pays."""

from dataclasses import dataclass

import numpy as np

from jaxfit.engine.batch import Batch, Settings, Solution
from jaxfit.engine.noise import only_noise
from jaxfit.engine.retries import PERFECT
from jaxfit.engine.rounds import MANY
from jaxfit.engine.search.doubt import doubt
from jaxfit.engine.search.multistart import QUICK, REPAIR, THOROUGH, Effort, search
from jaxfit.status import Status

_CHEAPNESS = {REPAIR: 16, QUICK: 8, THOROUGH: 1}  # searches for the time of a thorough one
_REWARD = 16  # thorough searches that a clear gain is worth
# And those that a wrong optimum adds to each later stage: more, if a repair could not leave it.
_CREDIT = {REPAIR: 1 / 16, QUICK: 4, THOROUGH: 0}
_ROUNDING = 1e-12  # an RSS below this share of the spread of y may be all rounding, in float32


@dataclass
class Review:
    """Improves `solution` in place."""

    batch: Batch
    settings: Settings
    solution: Solution
    known: np.ndarray | None  # (P, m): solutions of similar fits
    tries: float  # the time that each stage may take without a gain, in thorough searches
    trapped: bool = False  # whether some fit has proved to be at a wrong optimum

    def of_searched(self) -> None:
        """For fits that have each had a quick search."""
        self._escalate(np.arange(len(self.batch)), REPAIR, THOROUGH)

    def of_matched(self, odd: np.ndarray, wary: bool) -> None:
        """For fits that began at another's solution.

        Only the `odd` ones are examined, unless `wary` or one of them proves to have been misled.
        """
        doubtful, plausible = self._sorted_out(np.flatnonzero(odd))
        self._while_it_pays(REPAIR, doubtful)
        if wary or self.trapped:
            more, others = self._sorted_out(np.flatnonzero(~odd))
            self._while_it_pays(REPAIR, more)
            # A plausible fit should have just one optimum, so here even a slight gain tells.
            self._while_it_pays(REPAIR, np.append(plausible, others), 0.1)
            doubtful = np.append(doubtful, more)
        self._escalate(doubtful, QUICK, THOROUGH)

    def of_robust(self) -> None:
        """For fits under a robust loss, whose starts came from least squares."""
        self._while_it_pays(QUICK, _in_turn(self.solution.cost))

    def _escalate(self, fits: np.ndarray, *efforts: Effort) -> None:
        for effort in efforts:
            fits, _ = self._sorted_out(fits)
            self._while_it_pays(effort, fits)

    def _sorted_out(self, fits: np.ndarray) -> list[np.ndarray]:
        """Of those `fits` that a search might help: the doubtful, and the others."""
        batch, solution = self.batch, self.solution
        tss = solution.tss[fits]
        needless = ~(tss > 0) | (solution.rss[fits] <= PERFECT * tss)
        fits = fits[~needless & (solution.status[fits] < Status.TOO_FEW_POINTS)]
        if len(fits) and self.settings.n_fits >= MANY:
            fits = fits[~only_noise(batch.take(fits), solution.take(fits))]
        doubts = doubt(batch.take(fits), self.settings, solution.take(fits)) if len(fits) else fits
        return [fits[side][_in_turn(doubts[side])] for side in (doubts >= 1, doubts < 1)]

    def _while_it_pays(self, effort: Effort, fits: np.ndarray, errors: float = 2.0) -> None:
        """A gain is clear if it is as large as that of a step of so many standard `errors`."""
        solution, cheapness = self.solution, _CHEAPNESS[effort]
        done, allowed = 0, int(cheapness * self.tries)
        if effort is QUICK and self.settings.n_fits < MANY:
            allowed = len(fits)
        while len(group := fits[done:allowed]):
            before = solution.take(group)
            best = before if effort is REPAIR else None
            found = search(self.batch.take(group), self.settings, effort, self.known, best)
            solution.keep_better(group, found)
            after = solution.cost[group]
            chance = errors**2 * after / np.maximum(solution.dof[group], 1)
            gained = np.isfinite(after) & ~(before.cost - after <= chance)
            gained &= ~(before.rss < _ROUNDING * before.tss)
            misled = int(np.sum(gained & (before.status == Status.CONVERGED)))
            self.trapped |= misled > 0
            self.tries += misled * _CREDIT[effort]
            done, allowed = allowed, allowed + cheapness * _REWARD * int(gained.sum())


def _in_turn(doubts: np.ndarray) -> np.ndarray:
    """An order that takes the worst in turn with any, since the worst may be beyond help."""
    ranks = np.argsort(np.argsort(-doubts, kind="stable"))
    turns = np.minimum(ranks, np.random.default_rng(0).permutation(len(doubts)))
    return np.argsort(turns, kind="stable")
