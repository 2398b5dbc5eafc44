"""Frozen data: the graph model, what the viewer draws, and the file format."""
