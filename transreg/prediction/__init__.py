"""Row results: predictions, residuals and model matrices."""
