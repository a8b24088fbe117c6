"""Serve Qwen on MLX, with a prefix cache that knows about reasoning."""
