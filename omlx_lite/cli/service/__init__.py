"""`omlx-lite service`: the server as a launchd agent or a systemd user unit."""
