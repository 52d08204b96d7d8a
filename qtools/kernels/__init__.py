"""The multipliers, shifts and limits that a quantized model's kernels compute with."""
