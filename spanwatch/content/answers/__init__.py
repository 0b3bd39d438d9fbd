"""Reads an answer: how it ends, whether it admits that nothing was found, and where its details came from."""
