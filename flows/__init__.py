"""Prefect flows, and how to run them with or without a server."""

import os

# Prefect reads this as it is imported.
os.environ.setdefault("DO_NOT_TRACK", "1")
