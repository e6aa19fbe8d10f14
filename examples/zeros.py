"""A response with zeros: from log(y + 1), whose answer depends on the units, to a quasi-Poisson fit."""

from transreg import coef, datasets, glm, interpret, lm, predict, summary

women = datasets.load("PSID1976")  # 325 of the 753 did no paid work
terms = "youngkids + age + education"

# The "+ 1" is one hour, or one 40-hour week, and the effect of a young child changes with that choice.
for left in ("log(hours + 1)", "log(hours / 40 + 1)"):
    print(left, coef(lm(f"{left} ~ {terms}", women))["youngkids"].round(2))

# Taking the log of the mean needs no constant. Robust errors need no assumption about the spread either.
model = glm(f"hours ~ {terms}", women, family="quasipoisson", vcov="HC1")
print(summary(model))
print(interpret(model))
print("mean hours:", women["hours"].mean().round(1), "predicted:", predict(model, type="response").mean().round(1))
