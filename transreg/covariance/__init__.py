"""Covariance estimators: heteroskedasticity-consistent, clustered and Newey-West."""
