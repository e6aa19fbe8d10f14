"""A log-log model, whose coefficients are elasticities: is a cherry tree's trunk a cone?"""

from transreg import confint, datasets, interpret, linear_hypothesis, lm, slopes

trees = datasets.load("trees")
model = lm("log(Volume) ~ log(Girth) + log(Height)", trees)
print(confint(model).round(2))
print(interpret(model, {"Girth": "+10%", "Height": "+10%"}))

# A cone's volume grows with the square of its width, and in proportion to its height.
print(linear_hypothesis(model, ["log(Girth) = 2", "log(Height) = 1"]))

# Any model has an elasticity at each row. Without logs it is not constant, so this is its average.
untransformed = lm("Volume ~ poly(Girth, 2) + Height", trees)
print(slopes(untransformed, "Girth", elasticity=True).round(2))
