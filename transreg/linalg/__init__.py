"""Numerical building blocks on arrays. They do not depend on formulas or data sources."""
