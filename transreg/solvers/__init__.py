"""Numerical solvers that reduce the fitting data to coefficients. They do not depend on the model classes."""
