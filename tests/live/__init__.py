"""transreg against a running R, on generated and classic cases. See docs/testing.md."""
