"""Marginal means, contrasts, averaged effects and slopes."""
