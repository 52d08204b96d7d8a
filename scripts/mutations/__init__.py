"""Ways to damage a file. Each takes a seeded generator and the content, and gives a name and the damaged content."""

from collections.abc import Callable
from random import Random

import numpy as np

Damage = Callable[[Random, bytes], tuple[str, bytes]]

NUMBERS = (0, 1, -1, 2, 3, 7, -2, 64, 255, 65536, 2**31 - 1, -(2**31))
VALUES = (np.nan, np.inf, -np.inf, 3e38, 1e-44, 0)
