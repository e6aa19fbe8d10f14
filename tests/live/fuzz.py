"""Feed broken formulas to every kind of model, with limits on time and memory: python -m tests.live.fuzz 9999 --seed 1

Each fit goes on to some random verbs. The only acceptable outcomes are a result or a TransregError. This needs no R.
"""

import argparse
import random
import re
import resource
import signal
import sys
import traceback
import warnings
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from itertools import chain

import numpy as np
import pandas as pd

import transreg as tr
from transreg.transforms.registry import FUNCTIONS

from .fuzz_verbs import SLOW_VERBS, VERBS, VerbArguments
from .generate import generate_lm_case
from .kinds import generate_absorbed_case, generate_glm_case
from .mixed import generate_mixed_case
from .smooths import generate_gam_case

MEMORY_LIMIT_BYTES = 4 * 2**30  # bytes of address space
CPU_TIMEOUT_SECONDS = 10  # of processor time for one formula
SLOW_VERB_SHARE = 0.1  # of the fits

EXPENSIVE_FORMULAS = [
    *("I(1:1e9)", "poly(x, 1e6)", "ns(x, 1e8)", "bs(x, degree = 1e5)", "cut(x, 1e9)", "cut(x, 1e5)", "id:id2"),
    *("interaction(id, id2)", "id * id2 * x", "poly(x, z, p, k, degree = 100)", "ns(x, 999):ns(z, 999)", "C(id, poly)"),
    *("I(x %in% rep(1:1e5, 1e5))", "I(x %in% seq(0, 1, 1e-12))", "C(g, contr.sum(1e6))", "C(g, matrix(1, 1e5, 1e5))"),
    *("(" * 5000 + "x" + ")" * 5000, "-" * 5000 + "x", "x" + "[1]" * 5000, "I(x" + "^x" * 5000 + ")", "(. + x)^1e9"),
    "cut(x, quantile(x, 0:1e5/1e5))",
    " + ".join(f"I(x + sum({k}:1e5))" for k in range(3000)),
    "I(x + length(cbind(" + ", ".join(["1:1e5"] * 3000) + ")))",
    "I(x + length(c(" + ", ".join(["1:1e5"] * 3000) + ")))",
    "I(x + " + " + ".join(["sum(1:1e5)"] * 3000) + ")",
    "cbind(" + ", ".join(["poly(x, z, degree = 100, raw = TRUE)"] * 100) + ")",
    " + ".join(f"cut(x + {k}, 1e5)" for k in range(2000)),
    "poly(poly(poly(x, 20, raw = TRUE), degree = 3, raw = TRUE), degree = 1, raw = TRUE)[, 1]",
    "scale(" * 12 + "cbind(x, z, p, k)" + ")" * 12,
    "poly(" * 12 + "cbind(x, z, p, k)" + ", raw = TRUE)" * 12,
]

_VALUES = """0 1 2 3 -1 0.5 99 1e4 1e5 1e9 1e308 1e-320 2L Inf -Inf NaN NA NULL TRUE F '' 'a' '2021-01-01' '%Y' 1:3
    1:1e5 c() c(1,NA) c('u','v') letters contr.sum contr.sum(3) matrix(1:6,3)
    x z k p e g h o t d w y x*NA 1/k . x x z"""
_ARGUMENT_NAMES = "df degree knots levels labels breaks raw ref base sep na.rm digits scale center exclude x"
_SYMBOLS = [*"+-*/:^~()[],=<>!&|.`'\"#$%\\ \n\0\u00b2\ud800", "%in%", "%%", "%/%", "==", "::", "**", "offset("]
_TOKEN = re.compile(r"[\w.]+|\s+|.")


_GENERATORS = (
    *(generate_lm_case, generate_glm_case, generate_lm_case, generate_absorbed_case, generate_mixed_case),
    *(generate_lm_case, generate_glm_case, generate_absorbed_case, generate_gam_case),
)
_ERROR_OPTIONS = ({"cluster": "G"}, {"cluster": "G + H"}, {"vcov": "HC3"}, {"vcov": tr.newey_west()})
_COUNT_FAMILIES = ({"family": "negbin"}, {"family": "negbin", "theta": 2}, {"family": "tweedie", "variance_power": 1.5})


@lru_cache(maxsize=64)
def _get_base_case(seed, number):
    """Return a case of the comparison with R, which may also have an instrument, groups or chosen errors."""
    generate_case, rng = _GENERATORS[number % len(_GENERATORS)], random.Random(f"options {seed} {number}")
    case = generate_case(seed, number)
    formula, options = case.formula + (" | " + " + ".join(case.absorbed) if case.absorbed else ""), dict(case.options)
    if generate_case is generate_mixed_case:
        return case
    if "family" not in options and rng.random() < 0.25:
        formula += " | V ~ R"
    if options.get("family") == "poisson" and rng.random() < 0.5:
        options |= rng.choice(_COUNT_FAMILIES)
    if rng.random() < 0.4:
        options |= rng.choice(_ERROR_OPTIONS)
    if generate_case is not generate_gam_case and rng.random() < 0.15:
        options["by"] = "H"
    array_rng = np.random.default_rng(rng.getrandbits(64))

    def add_columns(data):
        instrument, noise = array_rng.normal(size=(2, len(data)))
        clusters, groups = array_rng.integers(12, size=len(data)), array_rng.integers(3, size=len(data))
        return data.assign(R=instrument, V=instrument + noise, G=clusters, H=groups)

    return replace(case, formula=formula, options=options, data=add_columns(case.data), new=add_columns(case.new))


def generate_trial(seed, number):
    """Return fit arguments, data and new rows: a generated case with one argument mutated or replaced at random."""
    rng, case = random.Random(f"fuzz {seed} {number}"), _get_base_case(seed, number // 25)
    texts = {"formula": case.formula, **case.options}
    role = rng.choice(["formula"] * 7 + ["weights", "subset", "offset"])
    if number % 25 == 0:  # undamaged, it goes furthest
        return texts, case.data, case.new
    if role in texts and rng.random() < 0.6:
        texts[role] = _mutate_text(rng, texts[role])
    else:
        template = (
            rng.choice(["y ~ {}", "y ~ {}", "y ~ g * {}", "y ~ 0 + x:{}", "{} ~ x", "y ~ x | {}"])
            if role == "formula"
            else "{}"
        )
        texts[role] = template.format(_generate_call(rng, 2))
    return texts, case.data, case.new


def _mutate_text(rng, text):
    tokens = _TOKEN.findall(text)
    for _ in range(rng.choice([1, 1, 2, 3])):
        index = rng.randrange(len(tokens) + 1)
        replacements = rng.choice(
            [_SYMBOLS, _VALUES.split(), sorted(FUNCTIONS), tokens or [""], [""], [_generate_call(rng, 1)]]
        )
        value_indices = [
            k for k, token in enumerate(tokens) if token.isdigit() or (len(token) == 1 and token.isalpha())
        ]
        if value_indices and rng.random() < 0.6:  # what still parses gets further
            tokens[rng.choice(value_indices)] = rng.choice(_VALUES.split())
        else:
            tokens[index : index + rng.randrange(2)] = [rng.choice(replacements)]
    return "".join(tokens)


def _generate_call(rng, depth):
    def generate_value():
        return (
            _generate_call(rng, depth - 1)
            if depth and rng.random() < 0.3
            else rng.choice(rng.choice([_VALUES.split(), "123xz"]))
        )

    if rng.random() < 0.2:
        templates = [f"I({{}} {operator} {{}})" for operator in ("+", "/", "^", "%%", "%in%", ":", "<", "==", "&")]
        return rng.choice([*templates, "({})[{}]", "({})[, {}]"]).format(generate_value(), generate_value())
    first = rng.choice("xxzkpeghotd") if rng.random() < 0.6 else generate_value()
    names = (f"{rng.choice(_ARGUMENT_NAMES.split())} = " if rng.random() < 0.15 else "" for _ in range(9))
    other_arguments = [next(names) + generate_value() for _ in range(rng.choice([0, 0, 0, 1, 1, 1, 2, 3]))]
    name = rng.choice(rng.choice([sorted(FUNCTIONS), ["poly", "ns", "bs", "cut", "factor", "C", "scale", "cbind"]]))
    return f"`{name}`({', '.join([first, *other_arguments])})"


def build_expensive_trials():
    data = pd.DataFrame(np.random.default_rng(0).random((400, 5)), columns=list("yxzpk"))
    data = data.assign(g=list("abcd") * 100, id=[f"a{k}" for k in range(400)], id2=[f"b{k}" for k in range(400)])
    return [({"formula": f"y ~ {right}"}, data, data[:2]) for right in EXPENSIVE_FORMULAS]


def run_trial(arguments, data, new):
    """Return "fitted" or "refused". Any exception but a TransregError, or warning but a TransregWarning, is raised."""
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        warnings.simplefilter("ignore", tr.TransregWarning)
        try:
            has_smooth = re.search(r"\b(s|te)\(", arguments["formula"])
            is_mixed = "reml" in arguments or re.search(r"\| [\w:/]+\)", arguments["formula"])
            fit_model = tr.glm if "family" in arguments else tr.lm
            if "by" not in arguments:
                is_mixed = is_mixed and arguments.keys().isdisjoint({"family", "cluster", "vcov"})
                fit_model = tr.lmer if is_mixed else tr.gam if has_smooth else fit_model
            model = fit_model(data=data, **arguments)
        except tr.TransregError:
            return "refused"
        rng = random.Random(str(arguments))
        if "by" in arguments:
            for verb in (str, tr.coef, tr.tidy, tr.glance, lambda models: tr.predict(models, new)):
                with suppress(tr.TransregError):
                    verb(model)
            if not model:
                return "refused"
            model = rng.choice(list(model.values()))
        variables = (rng.choice([*model.design.prediction_design.inputs, "x"]) for _ in range(2))
        verb_arguments = VerbArguments(model, *variables, new)
        names = ["summary", "predict", *rng.sample(sorted(VERBS.keys() - SLOW_VERBS), 4)]
        if rng.random() < SLOW_VERB_SHARE:
            names.append(rng.choice(sorted(SLOW_VERBS)))
        for name in names:
            with suppress(tr.TransregError):
                str(VERBS[name](verb_arguments))
    return "fitted"


def _raise_timeout(*_):
    raise TimeoutError(f"more than {CPU_TIMEOUT_SECONDS} seconds")


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.live.fuzz", description=__doc__)
    parser.add_argument("count", type=int)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--first", type=int, default=0, help="the number of the first case, to repeat one")
    options, counts = parser.parse_args(), Counter(fitted=0, refused=0, failed=0)
    resource.setrlimit(resource.RLIMIT_AS, (MEMORY_LIMIT_BYTES, resource.getrlimit(resource.RLIMIT_AS)[1]))
    signal.signal(signal.SIGPROF, _raise_timeout)
    numbers = range(options.first, options.first + options.count)
    expensive_trials = () if options.first else enumerate(build_expensive_trials())
    for number, trial in chain(
        expensive_trials, ((number, generate_trial(options.seed, number)) for number in numbers)
    ):
        signal.setitimer(signal.ITIMER_PROF, CPU_TIMEOUT_SECONDS)
        try:
            counts[run_trial(*trial)] += 1
        except Exception:
            counts["failed"] += 1
            print(f"{number}: {trial[0]!a:.300}\n{traceback.format_exc(-3)}", flush=True)
    print(", ".join(f"{count:,} {name}" for name, count in counts.items()))
    return 1 if counts["failed"] else 0


if __name__ == "__main__":
    sys.exit(main())
