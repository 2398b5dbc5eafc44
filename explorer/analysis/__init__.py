"""Results worked out from a graph alone."""
