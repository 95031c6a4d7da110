"""Samplers that work on a population of weighted particles."""
