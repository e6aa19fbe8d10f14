"""A polynomial against a spline: highway fuel economy by engine size."""

from transreg import anova, compare, datasets, lm, predict, turning_points

mpg = datasets.load("mpg")
line, quadratic, cubic = (lm(f"hwy ~ poly(displ, {degree})", mpg) for degree in (1, 2, 3))
spline = lm("hwy ~ ns(displ, 4)", mpg)

# Each polynomial is a special case of the next, so F tests apply. The spline is not, so it is ranked and not tested.
print(anova(line, quadratic, cubic))
print(compare(quadratic, cubic, spline))

print("\nThe quadratic is lowest at this many litres:")
print(turning_points(quadratic, "displ").round(2))

# The largest engine in the data has 7 litres. Beyond it the cubic soars, while the spline goes on in a straight line.
engines = {"displ": [2, 6, 9]}
for model in (cubic, spline):
    print(f"\n{model.formula}, at 2, 6 and 9 litres:")
    print(predict(model, engines, interval="prediction").round(1))
