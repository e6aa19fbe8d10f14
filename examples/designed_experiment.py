"""A factorial experiment: two wools woven at three tensions, with the breaks counted on nine looms each."""

from transreg import anova, avg_comparisons, contrast, datasets, emmeans, glm, interpret, pairs

looms = datasets.load("warpbreaks")

# The counts vary about four times as much as Poisson counts would, which the negative binomial allows for.
model = glm("breaks ~ wool * tension", looms, family="negbin")
print(anova(model, type=2))

# The wools respond differently to tension, so compare the tensions within each wool.
means = emmeans(model, "tension", by="wool", scale="original")
print(means)
print(pairs(means))

# Against the lowest tension as a control, and one comparison that was planned before the data were seen.
print(contrast(means, "trt.vs.ctrl"))
print(contrast(means, {"low / the others": [1, -0.5, -0.5]}))

# What changing the wool does on average, in breaks for each loom.
print(avg_comparisons(model, "wool"))
print(interpret(model, "wool"))
