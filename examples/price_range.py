"""A price model, from `suggest` through validation to a range in currency."""

import numpy as np
import pandas as pd

from transreg import lm, predict, suggest, validate

generator = np.random.default_rng(0)
area, age = generator.uniform(40, 250, 600), generator.uniform(0, 80, 600)
price = 3000 * area * np.exp(-age / 200 + generator.normal(0, 0.2, 600))
sales = pd.DataFrame({"price": price, "area": area, "age": age})

line = lm("price ~ area + age", sales)
best = suggest(line).best

# The search runs again in each fold, so the second row is not flattered by it.
print(validate(line, best, folds=5))

houses = pd.DataFrame({"area": [60, 200], "age": [30, 30]})
ranges = predict(best, houses, scale="original", target="mean", interval="prediction", level=0.9)
for house, row in zip(houses.itertuples(), ranges.round(-3).itertuples(), strict=True):
    print(f"{house.area} m2: expect ${row.fit:,.0f}, and from ${row.lwr:,.0f} to ${row.upr:,.0f} in 9 sales out of 10")
