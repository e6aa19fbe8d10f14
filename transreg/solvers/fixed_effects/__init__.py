"""Elimination of absorbed factors (fixed effects) from a least-squares problem."""
