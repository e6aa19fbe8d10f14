"""Models as JSON files that hold no rows and no code."""
