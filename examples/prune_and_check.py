"""After the first summary: test whole variables, prune the model, and check what is left."""

from transreg import anova, bp_test, cooks_distance, datasets, lm, step, summary, vif

mtcars = datasets.load("mtcars")
full = lm("mpg ~ wt + I(wt^2) + hp + qsec + drat + factor(cyl)", mtcars)
print(anova(full, by="variable"))

# wt is never dropped while I(wt^2) stays. After a search, the p-values that remain are optimistic.
pruned = step(full)
print(summary(pruned, vcov="HC3"))

print(bp_test(pruned))
print(vif(pruned).round(1))
print("\nThe cars that move the fit most:")
print(cooks_distance(pruned).nlargest(3).round(2))
