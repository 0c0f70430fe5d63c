"""Finding out what a model does, and where it goes wrong."""
