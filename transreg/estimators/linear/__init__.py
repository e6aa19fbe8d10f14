"""The linear model, with an optional estimated response power and estimated breakpoints."""
