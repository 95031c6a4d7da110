"""Point estimators that match moments, and the `Estimate` they return."""
