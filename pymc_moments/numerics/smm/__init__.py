"""The search by simulation, on arrays."""
