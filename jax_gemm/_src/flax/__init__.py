"""The Flax layers. Nothing else needs Flax to be installed."""
