"""Plain-language statements of each predictor's effect."""
