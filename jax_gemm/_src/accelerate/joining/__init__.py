"""Makes one CPU call of several products, and of the normalisation or slicing before them."""
