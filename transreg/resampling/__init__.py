"""Refitting a model to resampled rows: the bootstrap and cross-validation."""
