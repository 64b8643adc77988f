"""Recording inside a training loop."""
