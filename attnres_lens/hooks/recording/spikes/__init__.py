"""`spikes=True`: a cheap look at every step, and a replay of the batches at which something jumps."""
