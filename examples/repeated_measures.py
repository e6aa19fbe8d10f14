"""Two designs whose rows are not independent: repeated measures of people, and a split plot. The data are simulated."""

import numpy as np
import pandas as pd

from transreg import anova, emmeans, interpret, lm, lmer, pairs, predict, summary

rng = np.random.default_rng(1)

# Repeated measures: 20 people on 8 days, each with their own level and trend.
person, day = np.divmod(np.arange(160), 8)
level, trend = rng.normal(0, [[25], [6]], (2, 20))[:, person]
trial = pd.DataFrame({"person": person, "day": day, "time": 250 + level + (10 + trend) * day + rng.normal(0, 20, 160)})
growth = lmer("time ~ day + (day | person)", trial)
print(summary(growth))
print(interpret(growth))
print(predict(growth, {"day": [7, 7], "person": [0, 99]}, interval="prediction"))  # a known person, and a new one

# A split plot: each of 6 blocks has a plot of each variety, and each plot has 4 doses. The varieties do not differ.
plot_index, dose = np.divmod(np.arange(72), 4)
block, variety = np.divmod(plot_index, 3)
field = pd.DataFrame({"block": block, "variety": np.array(["A", "B", "C"])[variety], "dose": dose})
field["crop"] = 80 + 12 * dose + rng.normal(0, 14, 6)[block] + rng.normal(0, 10, 18)[plot_index] + rng.normal(0, 8, 72)
split_plot = lmer("crop ~ variety + factor(dose) + (1 | block/variety)", field)
print(anova(split_plot))
print(pairs(emmeans(split_plot, "variety")))

# Absorbing the blocks treats the 72 rows as independent replicates of variety, which has only 18.
print(anova(lm("crop ~ variety + factor(dose) | block", field, vcov="iid")))
