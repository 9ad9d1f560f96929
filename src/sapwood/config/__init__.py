"""Settings: their schema, and loading them from YAML and the command line."""
