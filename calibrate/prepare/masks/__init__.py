"""Attention masks and other huge fills, which no integer encoding can span."""
