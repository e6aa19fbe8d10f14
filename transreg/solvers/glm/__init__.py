"""Families, links and iteratively reweighted least squares."""
