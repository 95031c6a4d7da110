"""The method of learned moments, which trains a generator of new rows or small images."""
