"""The original scale, terms, slopes, interpretation and comparison, beside the same sums written directly in R."""

import numpy as np
from harness import Case, Python, R
from peers import copy_without_cache
from tables import MAIN_FORMULA, generate_mixed_data

import transreg as tr

ROOT = MAIN_FORMULA.replace("log(y)", "sqrt(y)")
OTHER = "sqrt(y) ~ log(x) + ns(z, 6) + I(w^2) + g"
PARABOLA = "log(y) ~ poly(x, 3) + ns(z, 6) + w + I(w^2) + g"

COLUMNS = "X <- function(rows) model.matrix(delete.response(terms(m)), rows, xlev = m$xlevels)"
TYPICAL = """at <- as.data.frame(lapply(d[c('x', 'z', 'w')], quantile, 0.5, type = 1, names = FALSE))
at$g <- d$g[match(names(which.max(table(d$g))), d$g)]"""
SLOPES = f"""{COLUMNS}
W <- X(d); D <- (X(transform(d, x = x + 1e-5)) - X(transform(d, x = x - 1e-5))) / 2e-5
y <- exp(drop(W %*% coef(m))); slope <- y * drop(D %*% coef(m)); G <- y * D + slope * W"""
INTERPRET = f"""{COLUMNS}; {TYPICAL}
ends <- lapply(d[c('x', 'z')], quantile, c(0.25, 0.75), type = 1, names = FALSE); ends$g <- factor(levels(d$g))
L <- do.call(rbind, lapply(names(ends), function(v) {{
  rows <- at[rep(1, length(ends[[v]])), ]; rows[[v]] <- ends[[v]]; W <- X(rows)
  sweep(W[-1, , drop = FALSE], 2, W[1, ])
}}))
exp(drop(L %*% coef(m)) + sqrt(rowSums((L %*% vcov(m)) * L)) %o% qt(c(0.5, 0.025, 0.975), df.residual(m)))"""
TURNS = f"""{COLUMNS}; {TYPICAL}
D <- function(v) {{ rows <- at[rep(1, length(v)), ]; rows$w <- v
  (X(transform(rows, w = w + 1e-4)) - X(transform(rows, w = w - 1e-4))) / 2e-4 }}
grid <- seq(min(d$w), max(d$w), length.out = 1000); k <- which(diff(drop(D(grid) %*% coef(m)) > 0) != 0)
v <- uniroot(function(v) D(v) %*% coef(m), grid[k + 0:1], tol = 1e-12)$root
c(v, sqrt(D(v) %*% vcov(m) %*% t(D(v))) / abs((D(v + 0.01) - D(v - 0.01)) %*% coef(m) / 0.02))"""
COMPARE = """score <- function(m, inverse, jacobian) c(
  AIC(m) - 2 * jacobian, sqrt(mean((d$y - inverse(fitted(m)))^2)),
  sqrt(mean((d$y - inverse(fitted(m) + resid(m) - resid(m) / (1 - hatvalues(m))))^2)))
c(score(m, function(u) exp(u) * mean(exp(resid(m))), -sum(log(d$y))),
  score(other, function(u) u^2 + mean(resid(other)^2), sum(log(0.5 / sqrt(d$y)))))"""
# Averaging over every residual is quadratic, so R is given the square's closed form, which ignores the floor at zero.
SQUARE = "predict(m, d)^2 + mean(resid(m)^2)"


def interpret_quartiles(model, data, _):
    changes = {name: tuple(np.quantile(data[name], [0.25, 0.75], method="inverted_cdf")) for name in "xz"}
    return tr.interpret(model, changes | {"g": None}, only=True, vcov="iid").to_frame()


def build_cases(rows, target):
    def build_case(
        name, verb, timed, formula=MAIN_FORMULA, answer=lambda result: result, r_answer="result", setup="", **options
    ):
        def fit_models(data):
            return tr.lm(formula, data), data, tr.lm(OTHER, data)

        def run_verb(arguments):
            model = copy_without_cache(arguments[0])
            return verb(model, *arguments[1:])

        peer = R(timed, f"m <- lm({formula}, d); {setup}", r_answer)
        return Case(
            f"{name}, {rows:,} rows",
            target,
            lambda: generate_mixed_data(rows),
            Python(run_verb, fit_models, answer),
            {"R": peer},
            **options,
        )

    totals = {"answer": lambda result: result.sum(), "r_answer": "colSums(cbind(result))"}
    mean = {"scale": "original", "target": "smearing"}
    return [
        build_case(
            "`predict` on the original scale with an interval",
            lambda m, d, _: tr.predict(m, d, scale="original", interval="prediction"),
            "exp(predict(m, d, interval = 'prediction'))",
            **totals,
        ),
        build_case(
            "`predict` by smearing after a log",
            lambda m, d, _: tr.predict(m, d, **mean),
            "exp(predict(m, d)) * mean(exp(resid(m)))",
            **totals,
        ),
        build_case(
            "`predict` by smearing after a root",
            lambda m, d, _: tr.predict(m, d, **mean),
            SQUARE,
            ROOT,
            **totals,
            tolerance=1e-4,
        ),
        build_case(
            "`predict` of the mean after a log",
            lambda m, d, _: tr.predict(m, d, scale="original", target="mean"),
            "predict(glm(update(formula(m), y ~ .), quasipoisson, d), d, type = 'response')",
            **totals,
        ),
        build_case(
            "`predict` by term",
            lambda m, d, _: tr.predict(m, d, type="terms"),
            "predict(m, d, type = 'terms')",
            answer=lambda result: (result**2).sum(),
            r_answer="colSums(result^2)",
        ),
        build_case(
            "`slopes` at each row",
            lambda m, d, _: tr.slopes(m, "x", d, scale="original"),
            f"{SLOPES}; cbind(slope, sqrt(rowSums((G %*% vcov(m)) * G)))",
            answer=lambda result: result.iloc[:, :2].sum(),
            r_answer="colSums(result)",
        ),
        build_case(
            "`slopes` averaged",
            lambda m, *_: tr.slopes(m, "x", scale="original"),
            f"{SLOPES}; g <- colMeans(G); c(mean(slope), sqrt(g %*% vcov(m) %*% g))",
            answer=lambda result: result.iloc[0, :2],
        ),
        build_case(
            "`interpret`",
            interpret_quartiles,
            INTERPRET,
            answer=lambda result: result[["estimate", "conf_low", "conf_high"]].to_numpy().T,
        ),
        build_case(
            "`turning_points`",
            lambda m, *_: tr.turning_points(m, "w"),
            TURNS,
            PARABOLA,
            answer=lambda result: result.iloc[0, :2],
            tolerance=1e-5,
        ),
        build_case(
            "`compare` of two models",
            lambda m, _, other: tr.compare(m, copy_without_cache(other)),
            COMPARE,
            answer=lambda result: result.to_frame()[["aic", "rmse", "loo_rmse"]],
            setup=f"other <- lm({OTHER}, d)",
        ),
    ]


CASES = [*build_cases(300, 1), *build_cases(200_000, 2)]
