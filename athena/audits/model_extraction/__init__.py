"""Model extraction: reproducing a model from its responses."""
