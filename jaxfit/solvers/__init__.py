"""The numerical methods, in pure JAX. Fits lie on a last axis, `lanes`, which one fit lacks."""
