"""Recall, mean average precision and diagnostics, and the truth that they rest on."""
