"""Runs programs that nobody has read, with no network, none of the user's files, and limits."""
