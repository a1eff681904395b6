"""Makes one CPU call of products that share their rows, and of the normalisation of those rows."""
