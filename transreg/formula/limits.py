"""Size limits on a formula. They are far above real use, and bound the time and memory spent on an erroneous one."""

MAX_CHARACTERS = 200_000
MAX_TOKENS = 50_000  # names, numbers, operators and brackets; parsing time is proportional to this count
MAX_DEPTH = 50  # levels of nesting, so that recursion over a syntax tree cannot overflow the stack
MAX_TERMS = 10_000
MAX_STEPS = 25_000_000  # variables copied while crossing terms, including those of duplicate terms
