"""Random data with edge cases of every column type, and random formulas. A case depends only on its seed and number."""

import random
import re

import numpy as np
import pandas as pd

from .oracle import ComparisonCase

# Columns by role. x is any number, z and y are positive, k has ties, p is a share and e is on an extreme scale.
# g is text, h is categorical, o is ordered, t is logical, d is a date and w is a weight.
_UNUSUAL_NAMES = [
    "`net income`",
    "größe",
    "a.b",
    "class",
    "C",
    "`2nd`",
    "`50%`",
    "log",
    "T",
    "`a:b`",
    ".hid",
    "x_1",
    "变量",
]
_LABELS = [
    ["a", "b", "c", "d", "e", "f"],
    ["b", "A", "a", "B", "ab", "Ab"],
    ["low dose", "high-dose", "none", "<5", "é", "Z"],
    ["4", "f", "r", "x1", "x10", "x2"],
]

_POSITIVE = "{z}; {z}; {z}; {p}; {k} + 1; abs({x}) + 0.5; {z} * {p}"
_ANY = "{x}; {x}; {x}; {z}; {z}; {k}; {p}; {e}; log({z}); {x} + {z}"
_CONDITIONS = """{x} > 0; {k} >= 3; {z} < median({z}); {t}; !{t}; {k} %in% c(1, 3); {x} > -0.5 & {p} < 0.8
    {t} | {k} == 2; {g} == {level}; {g} != {level}; {o} > "lo"; {h} %in% c("u", "w"); {k}%%2 == 0; !is.na({x})
    {d} >= as.Date("2021-01-15"); xor({t}, {x} > 0)"""
_NUMBERS = """{x}; {x}; {x}; {z}; {z}; {k}; {p}; {e}; {e}; {d}; log(POS); log2(POS); log(POS, 10); log1p(POS); sqrt(POS)
    I(1/(POS)); I((POS)^-0.5); I((ANY)^2); I({e}^2); I({x}^3); I({x} * {z}); I({x}/{z}); I(-{x}^2 + 1e-3); I(2 * {x})
    exp({x}); exp(-{z}/10); abs(ANY); sign({x}); sin(2 * pi * {p}); cos({x}); tan({p}); atan(ANY); tanh({x}); asinh(ANY)
    asin(sqrt({p})); qlogis({p}); qnorm({p}); plogis({x}); pnorm({x}, sd = 2); floor({z}); ceiling({x}); round({z}, 1)
    trunc({x} * 3); I({k}%/%2); I({z}%%1); pmax({x}, 0); pmin({x}, {z}); pmax({z} - 1, 0); ifelse(COND, {x}, 0)
    as.numeric(COND); as.integer({o}); as.numeric(factor({g})); I({x} - mean({x})); I({z}/sd({z})); I({z}/max({z}))
    I(({x} - median({x}))/IQR({x})); I({z} - quantile({z}, 0.25)); scale(ANY); scale(ANY, scale = FALSE)
    I(scale({x})^2); scale({z})[, 1]; as.numeric({d}); I({x} * (COND)); findInterval({x}, c(-1, 0, 1)); nchar({g})"""
_BASES = """poly(ANY, SMALL); poly(ANY, SMALL); poly({x}, degree = 4); poly(ANY, SMALL, raw = TRUE); poly({x}, 3)[, 2:3]
    poly({x}, {z}, degree = 2); poly({x}, {p}, degree = 2, raw = TRUE); poly(scale({z}), 2); ns(ANY, SMALL)
    ns(ANY, df = 4); ns({x}, knots = c(-0.3, 0.4)); ns({p}, 3, Boundary.knots = c(0.1, 0.9)); ns(scale({x}), 2)
    ns({z}, knots = quantile({z}, 1:2/3)); ns({x}, 3, intercept = TRUE); ns({d}, 2); bs(ANY); bs(ANY, df = 5)
    bs({x}, degree = 1, knots = 0); bs({z}, df = 4, degree = 2); bs({p}, 5, Boundary.knots = 0:1); cbind({x}, {z})"""
_FACTORS = """{g}; {g}; {g}; {h}; {h}; {h}; {o}; {o}; {t}; {t}; factor({k}); as.factor({g}); ordered({k}); I(COND)
    (COND); factor(COND); relevel(factor({g}), ref = {level}); relevel({h}, "v"); factor({h}, levels = c("w", "u"))
    factor({o}, ordered = FALSE); interaction({t}, {h}); interaction({g}, {t}, drop = TRUE); cut(ANY, SMALL)
    cut({x}, c(-Inf, -0.5, 0.5, Inf)); cut({p}, 0:4/4, right = FALSE); cut({z}, quantile({z}), include.lowest = TRUE)
    cut({x}, 2, labels = c("lo", "hi")); ifelse(COND, "yes", "no"); as.character({k}); C(factor({g}), CODING)
    C({o}, CODING); C(factor({k}), base = 2); C({o}, contr.poly, 1); paste({t}, {h}); format({d}, "%Y"); addNA({h})"""
_RESPONSES = """{y}; {y}; {y}; {y}; {y}; log({y}); log({y} + 1); sqrt({y}); 1/{y}; {y}^0.25; I({y}/1e4); {y} * 1e6
    scale({y}); {y} - {x}; log10({y}/{z}); I({y} > median({y}))"""
_SHAPES = """V; V; V; V; V; V; V; V; V:V; V * V; V * V; F/V; V %in% F; (V + V)^2; (V + V + V)^2; F * (V + V); V:V:V
    F * F; F:F; F * N * F; (V + V):F; F/F/N; F:N"""
_RARE = "log({x}); sqrt({x}); I(1/{k})"  # undefined for some rows
_WEIGHTS = "{w}; {w}; {z}; 1/{z}; {k}; {p}^2; {z}/mean({z}); ifelse({t}, 2, 0.5)"
_OFFSETS = "{x}; log({z}); 0.5 * {k}"
_CODINGS = "contr.sum; contr.helmert; contr.poly; contr.SAS; contr.treatment"
_RULES = {
    "POS": _POSITIVE,
    "ANY": _ANY,
    "COND": _CONDITIONS,
    "CODING": _CODINGS,
    "SMALL": "2; 2; 3",
    "N": _NUMBERS,
    "B": _BASES,
    "F": _FACTORS,
    "V": "N; N; N; F; F; B",
}
_RULE = re.compile(rf"\b({'|'.join(_RULES)})\b")


def generate_lm_case(seed, number):
    rng = random.Random(f"{seed} {number}")
    row_count = rng.choice([rng.randint(2, 12), *(rng.randint(20, 150) for _ in range(7))])
    table = _draw_table(rng, row_count + 3)
    names = {role: role for role in table}
    if rng.random() < 0.25:
        names |= zip(rng.sample(list(table), 5), rng.sample(_UNUSUAL_NAMES, 5), strict=True)
    level = f'"{rng.choice(table["g"].dropna().tolist() or ["a"])}"'

    def render_rule(rule):
        return _expand_rule(rng, rule).format(**names, level=level)

    response, terms = render_rule(_RESPONSES), [render_rule(_SHAPES) for _ in range(rng.choice([1, 1, 1, 2, 2, 3]))]
    ending = (
        render_rule(";".join(["+ 1", "- 1", "+ 0", f"+ offset({_expand_rule(rng, _OFFSETS)})"]))
        if rng.random() < 0.3
        else ""
    )
    if rng.random() < 0.03:
        terms.append(render_rule(_RARE))
    formula, smaller = (f"{response} ~ {' + '.join(model_terms) or 1} {ending}" for model_terms in (terms, terms[:-1]))
    if rng.random() < 0.05:
        formula = f"{response} ~ . - {render_rule('{e}; {g}; {d}; {k}')} + {terms[0]} {ending}"
    elif rng.random() < 0.05:
        formula += f" - {render_rule('{x}; {g}; {h}; {x}:{g}')}"
    options = _draw_options(rng, render_rule)
    if coded := [name for name in "gho" if names[name] == name and re.search(rf"[~+*] {name} [+*]", f"{formula} +")]:
        options["contrasts"] = {name: render_rule(_CODINGS) for name in coded if rng.random() < 0.5}
    table = table.rename(columns={role: name.strip("`") for role, name in names.items()})
    new = table.iloc[[row_count, row_count + 1, row_count + 2, rng.randrange(row_count)]]
    formula = formula.replace(" ", "") if rng.random() < 0.2 and not re.search('["`]', formula) else formula
    return ComparisonCase(
        f"seed {seed} case {number}", formula, smaller, table[:row_count], new, options, rng.choice([0.95, 0.8])
    )


def _expand_rule(rng, rule):
    return _RULE.sub(lambda match: _expand_rule(rng, _RULES[match[0]]), rng.choice(re.split(r"[;\n]", rule)).strip())


def _draw_options(rng, render_rule):
    probabilities = (
        ("weights", 0.25, _WEIGHTS),
        ("subset", 0.2, "COND; {x} > -1; {p} < 0.9; -1; -(1:2)"),
        ("offset", 0.07, _OFFSETS),
        ("na_action", 0.2, "exclude; exclude; exclude; fail"),
    )
    return {name: render_rule(rule) for name, probability, rule in probabilities if rng.random() < probability}


def _draw_table(rng, row_count):
    array_rng = np.random.default_rng(rng.getrandbits(64))

    def draw_labels(choices):
        shares = array_rng.dirichlet(np.full(len(choices), rng.choice([1, 5, 50])))  # uneven ones leave cells empty
        return array_rng.choice(choices, row_count, p=shares)

    digits = rng.choice([1, 2, 15])  # few make ties
    centre, spread = rng.choice([(0, 1e-9), (0, 1e12), (2000, 15), (1e6, 1e4), (0, 1e-3), (5e4, 2e4)])
    table = pd.DataFrame(
        {
            "x": array_rng.normal(size=row_count).round(digits),
            "z": array_rng.lognormal(size=row_count).round(digits) + 0.25,
            "k": array_rng.integers(0, rng.randint(3, 6), row_count),
            "p": array_rng.uniform(0.06, 0.94, row_count).round(digits),
            "e": centre + spread * array_rng.normal(size=row_count),
            "g": pd.Series(draw_labels(rng.choice(_LABELS)[: rng.randint(2, 6)]), dtype=object),
            "h": pd.Categorical(draw_labels(["u", "v", "w"]), rng.choice([["u", "v", "w"], ["w", "unused", "u", "v"]])),
            "o": pd.Categorical(draw_labels(["lo", "mid", "hi", "top"]), ["lo", "mid", "hi", "top"], ordered=True),
            "t": pd.array(array_rng.random(row_count) < 0.5, "boolean"),
            "d": pd.Timestamp("2020-06-01") + pd.to_timedelta(array_rng.integers(0, 500, row_count), "D"),
            "w": array_rng.integers(0, 5, row_count) * rng.choice([1, 0.25]),
        }
    )
    signal = 0.4 * table["x"] + 0.3 * table["t"].astype(float) + 0.2 * table["o"].cat.codes
    table["y"] = np.exp(signal + rng.choice([0.02, 0.3, 1]) * array_rng.normal(size=row_count)) * rng.choice(
        [1, 1, 50, 1e-3]
    )
    for name in rng.sample(list(table), rng.choice([0, 0, 0, 1, 2, 4])):
        table[name] = table[name].mask(array_rng.random(row_count) < 0.08)
    return table
