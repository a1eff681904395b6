"""The mixture-of-experts layer, below its argument checks. `layer` is the place to start."""
