"""Generation policy: what happens to a request between its protocol and the engine."""
