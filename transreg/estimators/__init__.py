"""The fitting functions and the model class that each returns."""
