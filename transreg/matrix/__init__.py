"""From terms and data to columns: the design, the model frame, contrasts and centring."""
