"""Draws fit.png, the README's picture. Run it from the repository root."""

from pathlib import Path

import numpy as np
from matplotlib import pyplot as plt

import jaxfit as jf

model = "a*exp(-x/tau)"
x = np.linspace(0, 8, 25)
y = 3 * np.exp(-x / 2) + np.random.default_rng(0).normal(0, 0.2, x.size)
start = {"a": 0.8, "tau": 5.0}
fits = {
    name: jf.fit(model, x, y, start, sigma=0.2, method=name.lower())
    for name in ("LM", "BFGS", "Adam")
}
grid = {"a": np.linspace(0.5, 4.5, 200), "tau": np.linspace(0.5, 6.5, 200)}

figure, (left, right) = plt.subplots(1, 2, figsize=(10, 3.9), layout="constrained")
fits["LM"].plot(left)
jf.landscape(model, x, y, grid, sigma=0.2).plot(right, paths=fits)
figure.savefig(Path(__file__).with_name("fit.png"), dpi=110, metadata={"Software": None})
