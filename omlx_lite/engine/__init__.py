"""Token ids in, token ids out: scheduling and the engine thread. Imports no MLX."""
