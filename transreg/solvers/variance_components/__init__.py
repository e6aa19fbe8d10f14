"""Linear mixed models from sums by level: the profiled criterion, its optimiser and the predicted effects."""
