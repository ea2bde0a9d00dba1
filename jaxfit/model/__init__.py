"""From a function or a formula to a traced program and its structure."""
