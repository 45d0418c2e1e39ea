"""Prefect blocks: settings and secrets that a team keeps on its Prefect server, and that recipes name."""

import os

# Prefect reads this as it is imported.
os.environ.setdefault("DO_NOT_TRACK", "1")
