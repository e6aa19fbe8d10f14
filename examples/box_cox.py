"""Choose a power for the response, and compare models across scales: stopping distance by speed."""

from transreg import aic, boxcox, compare, datasets, diagnose, lm, predict

cars = datasets.load("cars")
untransformed = lm("dist ~ speed", cars)
print(diagnose(untransformed))

power = boxcox(untransformed)
print(power)
root, logged = power.refit(), lm("log(dist) ~ speed", cars)

# Each model's own AIC is on its own scale, where the log seems to win by far. compare() measures them all in feet.
print("\nAIC, not comparable:", [round(aic(model), 1) for model in (untransformed, root, logged)])
print(compare(untransformed, root, logged))

print("\nFeet to stop from 10 and 21 mph:")
print(predict(root, {"speed": [10, 21]}, scale="original", interval="prediction").round(1))
