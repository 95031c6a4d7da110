"""Ranking, pruning and learning statistics."""
