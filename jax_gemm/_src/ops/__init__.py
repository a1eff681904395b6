"""The public products. They check their arguments, label the axes and bind the primitive."""
