"""Runs the roles: the worker pool, turns on a GPU, weight sync, and placement on a machine or a Ray cluster."""
