"""One module per command, from a typed config to an output directory. The CLI and the API call these."""
