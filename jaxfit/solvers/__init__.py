"""The numerical methods, in pure JAX. Fits lie on the last axes, called `lanes`; there may be none."""
