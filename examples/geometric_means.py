"""A log response, read as ratios of geometric means: ozone in New York, by wind and temperature."""

from transreg import datasets, interpret, lm, predict, summary, tidy

air = datasets.load("airquality")
model = lm("log(Ozone) ~ Wind + Temp", air)
print(summary(model))

# On the log scale effects add, so in parts per billion they multiply.
print(tidy(model, conf_int=True, exponentiate=True).round(3))
print(interpret(model, {"Wind": 5, "Temp": 10}))

# Undoing the log gives the median day. The mean is higher, because high readings stray further than low ones.
day = {"Wind": [5], "Temp": [90]}
for target in ("median", "mean"):
    print(f"\nThe {target} on a hot, still day:")
    print(predict(model, day, scale="original", target=target, interval="confidence").round(1))
