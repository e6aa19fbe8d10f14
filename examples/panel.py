"""Does a tax on beer save lives? Compare each state with itself, by absorbing states and years."""

from transreg import anova, avg_comparisons, datasets, glm, interpret, lm, modelsummary, update

states = datasets.load("Fatalities")
states["rate"] = states["fatal"] / states["pop"] * 10_000

# Across states a higher tax goes with more deaths. Within them it goes with fewer.
pooled = lm("rate ~ beertax", states, cluster="state")
within = update(pooled, ". ~ . | state")
both = update(within, ". ~ . + unemp + log(income) | . + year")
print(modelsummary(pooled, within, both, names=["pooled", "states", "and years"]))
print(anova(pooled, within, vcov="iid"))

# The same question of the counts themselves.
deaths = glm("fatal ~ beertax + unemp + offset(log(pop)) | state + year", states, "poisson", cluster="state")
print(interpret(deaths, {"beertax": 0.25}))
print(avg_comparisons(deaths, {"beertax": 0.25}))
