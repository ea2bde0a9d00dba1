"""Pictures of fits, of parameters chosen by hand, of batches and of landscapes.

Each takes `ax` and returns its axes: one `Axes`, or an array for a picture of several equal panels.
Such a picture takes one `Axes` for each panel, or a single one whose place it divides. Nothing is
shown or saved, and no matplotlib setting is changed.
"""

from jaxfit.plot.batches import groups, histograms, maps
from jaxfit.plot.curves import compare, curve, data
from jaxfit.plot.images import image
from jaxfit.plot.landscapes import contour, pairs, profile
from jaxfit.plot.misfit import errors, residual_histogram, residuals, squares
from jaxfit.plot.natural import fit, landscape
from jaxfit.plot.subject import Guess

__all__ = [
    "Guess", "compare", "contour", "curve", "data", "errors", "fit", "groups", "histograms",
    "image", "landscape", "maps", "pairs", "profile", "residual_histogram", "residuals", "squares",
]  # fmt: skip
