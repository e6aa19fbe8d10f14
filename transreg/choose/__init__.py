"""Choosing a transformation: powers, breakpoints, `suggest` and `compare`."""
