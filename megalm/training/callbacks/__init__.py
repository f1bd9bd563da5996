"""The built-in callbacks: everything that the loop does besides the training step."""
