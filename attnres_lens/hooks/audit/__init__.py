"""How a model's residuals depart from the paper."""
