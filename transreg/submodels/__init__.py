"""Fits and tests of models that differ from a fitted model by some terms."""
