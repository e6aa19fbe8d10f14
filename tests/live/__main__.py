"""Compare transreg with R on any number of generated cases: python -m tests.live 10000 --seed 1"""

import argparse
import sys
from collections import Counter

from .generate import generate_lm_case
from .judge import DISAGREED, MATCHED_DIRECTLY, MATCHED_SAFE_EQUIVALENT, compare_with_r
from .kinds import compare_by_columns_with_r, generate_absorbed_case, generate_glm_case
from .mixed import compare_mixed_with_r, generate_mixed_case
from .oracle import R_NOT_FOUND_MESSAGE, ROracle, find_rscript
from .smooths import compare_gam_with_r, generate_gam_case

KINDS = {
    "lm": (generate_lm_case, compare_with_r),
    "glm": (generate_glm_case, compare_by_columns_with_r),
    "gam": (generate_gam_case, compare_gam_with_r),
    "mixed": (generate_mixed_case, compare_mixed_with_r),
    "absorbed": (generate_absorbed_case, compare_by_columns_with_r),
}


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.live", description=__doc__)
    parser.add_argument("count", type=int)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--first", type=int, default=0, help="the number of the first case, to repeat one")
    parser.add_argument("--kind", choices=KINDS, default="lm")
    arguments = parser.parse_args()
    if not find_rscript():
        return R_NOT_FOUND_MESSAGE
    (generate, compare), counts, documented, outputs = KINDS[arguments.kind], Counter(), Counter(), Counter()
    with ROracle() as oracle:
        for number in range(arguments.first, arguments.first + arguments.count):
            case = generate(arguments.seed, number)
            verdict = compare(case, oracle)
            counts[verdict.outcome] += 1
            documented.update(verdict.differences)
            outputs.update(verdict.outputs)
            if verdict.outcome == DISAGREED:
                print(f"--first {number}: {case}\n{verdict.details}\n", flush=True)
    for outcome, count in {**dict(counts.most_common()), DISAGREED: counts[DISAGREED]}.items():
        print(f"{count:7,}  {outcome}")
    print("\nDocumented differences, of which a case may have several:")
    for difference, count in documented.most_common():
        print(f"{count:7,}  {difference}")
    print(f"\nOutputs that agree {MATCHED_DIRECTLY}, and {MATCHED_SAFE_EQUIVALENT}:")
    for part in dict.fromkeys(part for part, _ in outputs):
        print(f"{outputs[part, MATCHED_DIRECTLY]:7,} {outputs[part, MATCHED_SAFE_EQUIVALENT]:7,}  {part}")
    return 1 if counts[DISAGREED] else 0


if __name__ == "__main__":
    sys.exit(main())
