"""The likelihoods that go inside a PyMC model."""
