"""One module per command. Each function returns what its command prints with `--json`."""
