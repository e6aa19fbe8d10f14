"""Model diagnostics: influence measures, specification tests and `diagnose`."""
