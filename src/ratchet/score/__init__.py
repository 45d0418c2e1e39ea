"""Score: gives samples their rewards."""
