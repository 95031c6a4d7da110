"""The simulated method of moments."""
