"""Rewrites the stock products of a traced function into our primitive."""
