"""Instance segmentation in blocks: the operation, its stages and the built-in models."""
