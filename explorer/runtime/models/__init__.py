"""Live modules, for `Model`."""
