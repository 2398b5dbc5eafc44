"""Notes operators, frames and tensors while the code runs."""
