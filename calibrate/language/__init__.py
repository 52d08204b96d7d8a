"""Language models: from token ids alone to the samples that calibrate one, and to the passages that judge it."""
