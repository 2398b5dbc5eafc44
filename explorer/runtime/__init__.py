"""All that touches live tensors, modules and frames."""
