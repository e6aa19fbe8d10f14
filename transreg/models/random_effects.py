"""The result of `ranef`."""

import pandas as pd


class RandomEffects(dict[str, pd.DataFrame]):
    """Each grouping factor's predicted effects by level. `std_errors` has their conditional standard deviations."""

    def __init__(self, effects: dict[str, pd.DataFrame], std_errors: dict[str, pd.DataFrame]) -> None:
        super().__init__(effects)
        self.std_errors = std_errors
