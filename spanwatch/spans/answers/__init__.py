"""Reads an answer: whether it admits that nothing was found, and where its figures, ids and addresses came from."""
