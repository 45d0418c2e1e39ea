"""Copies a run's metrics from its journal to experiment trackers."""
