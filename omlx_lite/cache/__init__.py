"""The index of the prefix cache. It holds no payloads, and returns operations on them."""
