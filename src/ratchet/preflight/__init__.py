"""Reads a recipe's inputs, and finds what would fail before any work is done."""
