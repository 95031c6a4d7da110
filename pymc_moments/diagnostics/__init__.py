"""Checks and plots of a finished fit."""
