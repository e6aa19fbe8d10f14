"""Linear mixed models: `lmer`, its model class, and the verbs for random effects."""
