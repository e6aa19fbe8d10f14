"""The interface that every fitted model implements, and the types that verbs compute with."""
