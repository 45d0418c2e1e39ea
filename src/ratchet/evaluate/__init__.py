"""Evaluate: from scored held-out samples to figures, and to the comparison that the gate decides on."""
