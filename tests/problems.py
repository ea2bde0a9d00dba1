"""Seeded problems that several test files share, so that they also share compilations."""

import numpy as np
import scipy.optimize

X = np.linspace(0, 5, 64)


def decay(x, a, k, c):
    return a * np.exp(-k * x) + c


def peak(x, a, m, s, c):
    return a * np.exp(-0.5 * ((x - m) / s) ** 2) + c


def decays(count, seed=0, x=X, noise=2.0):
    """y, starts within 20% of the truth, and the truth."""
    random = np.random.default_rng(seed)
    truth = random.uniform([50, 0.5, 5], [150, 2, 15], (count, 3))
    y = decay(x, *truth.T[:, :, None])
    return (
        y + random.normal(0, noise, y.shape),
        truth * random.uniform(0.8, 1.2, truth.shape),
        truth,
    )


def peaks(count, seed=0):
    random = np.random.default_rng(seed)
    truth = random.uniform([50, 1.5, 0.35, 5], [150, 3.5, 0.75, 15], (count, 4))
    y = peak(X, *truth.T[:, :, None])
    return y + random.normal(0, 3, y.shape), truth * random.uniform(0.85, 1.15, truth.shape), truth


def by_scipy(model, x, y, p0, **options):
    """Tightly converged parameters and their standard errors."""
    tight = {"xtol": 1e-15, "ftol": 1e-15, "gtol": 1e-15, "jac": "3-point", "x_scale": "jac"}
    popt, cov = scipy.optimize.curve_fit(model, x, y, p0, method="trf", **tight | options)
    return popt, np.sqrt(np.diag(cov))


def errors(fit):
    return np.stack(list(fit.stderr.values()), axis=-1)


def assert_matches(fit, expected, tol=1e-3):
    popt, stderr = expected
    assert np.all(fit.success)
    assert np.max(np.abs(fit.popt - popt) / stderr) < tol
    np.testing.assert_allclose(errors(fit), stderr, rtol=max(tol, 1e-5))
