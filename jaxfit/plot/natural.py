"""Which picture suits a result."""

from typing import TYPE_CHECKING, Any

from jaxfit.plot.batches import groups, histograms, maps
from jaxfit.plot.curves import curve
from jaxfit.plot.images import image, is_image
from jaxfit.plot.landscapes import contour, pairs, profile
from jaxfit.plot.subject import Single, require_single
from jaxfit.plot.surface import varied
from jaxfit.results.fit import Fit

if TYPE_CHECKING:
    from jaxfit.results.landscape import Landscape

_MOST_GROUPS = 10  # as many as matplotlib has colours


def fit(fit: Single, ax: Any = None, **options: Any) -> Any:
    """The natural picture of a fit or a `Guess`, which is given the options.

    That is `curve` or `image` for a single fit, `groups` for a table of up to ten, `maps` for a
    batch of two dimensions, and `histograms` for any other.
    """
    if not isinstance(fit, Fit) or not fit.shape:
        if is_image(require_single(fit).data()):
            return image(fit, ax, **options)
        return curve(fit, ax, **options)
    if fit.groups is not None and len(fit.groups) <= _MOST_GROUPS and "names" not in options:
        return groups(fit, ax, **options)
    if len(fit.shape) == 2:
        return maps(fit, ax, **options)
    return histograms(fit, ax, **options)


def landscape(landscape: "Landscape", ax: Any = None, **options: Any) -> Any:
    """`profile`, `contour` or `pairs`, for one, two or more parameters: the grid's, or `names`."""
    available = varied(landscape)
    names = options.pop("names", None) or options.pop("name", None) or available
    names = [names] if isinstance(names, str) else list(names)
    if len(names) <= 1:
        return profile(landscape, ax, name=names[0] if names else None, **options)
    if len(names) == 2:
        return contour(landscape, ax, names=names, **options)
    return pairs(landscape, ax, names=names, **options)
