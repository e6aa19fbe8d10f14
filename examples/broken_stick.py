"""A broken stick with an estimated breakpoint: the temperature at which ozone starts to climb."""

from transreg import compare, datasets, interpret, lm, segmented, slopes, summary

air = datasets.load("airquality")
line = lm("Ozone ~ Temp", air)
piecewise = segmented(line, "Temp")
print(summary(piecewise))
print(piecewise.breakpoints.round(1))

print("\nParts per billion for each degree, at 65 and at 85 degrees:")
print(slopes(piecewise, "Temp", {"Temp": [65, 85]}).round(2))
print(interpret(piecewise, {"Temp": (75, 85)}))

# The breakpoint counts as a parameter, so the comparison is fair to the line.
print(compare(line, piecewise))
