"""All that the calibrator knows about operators: a row for each, by format. Targets state their differences."""
