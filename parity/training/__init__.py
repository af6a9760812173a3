"""Training: gradients, optimizers, loss curves, mixed precision and data."""
