"""Starting values for any model: drawn from the scales of the data, and shared within a batch."""
