"""One module for each protocol. They only translate."""
