"""The steps that make a model more accurate than the baseline: min/max ranges and rounding to nearest."""
