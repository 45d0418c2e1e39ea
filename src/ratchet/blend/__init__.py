"""Blend: from weighted sources to each iteration's draws."""
