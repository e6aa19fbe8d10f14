"""Penalised regression, with smoothing parameters chosen by restricted maximum likelihood."""
