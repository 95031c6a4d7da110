"""Generation by moment matching: `learned` trains generators, and `textures` shapes noise."""
