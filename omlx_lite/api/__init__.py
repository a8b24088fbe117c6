"""HTTP: routes, access control, validation and serialization."""
