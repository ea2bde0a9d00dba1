"""Every check of a caller's input, once. What leaves this package is clean."""
