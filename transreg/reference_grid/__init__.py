"""Reference grids, predictor summaries and changes in predictors."""
