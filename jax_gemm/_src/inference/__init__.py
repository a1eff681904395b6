"""`for_inference`, which packs the weights of any function and runs it on them."""
