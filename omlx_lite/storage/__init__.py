"""Everything on disk: the data directory and model files."""
