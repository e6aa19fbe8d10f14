"""The generalised linear model."""
