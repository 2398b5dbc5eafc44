"""See what a PyTorch cell really did."""
