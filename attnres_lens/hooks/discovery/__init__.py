"""Finding a model's wiring: trace the model, follow its residual stream, and prove what was found by intervening."""
