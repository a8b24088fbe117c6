"""What to draft for speculative decoding, and how many tokens. No tensors and no clock."""
