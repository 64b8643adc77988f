"""What every part of the hooks stands on: the wiring, calls of a model, taps, and keeping a model as it was."""
