"""Models to try the toolkit on, each with what is known of it from its source."""
