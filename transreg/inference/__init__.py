"""What a model says about its coefficients: summaries, tests and selection."""
