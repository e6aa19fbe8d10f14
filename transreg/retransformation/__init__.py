"""The mean of a transformed response on its original scale."""
