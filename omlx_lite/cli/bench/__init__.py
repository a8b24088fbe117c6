"""`omlx-lite bench`: the cache settings on against off, and prefill and decode speed."""
