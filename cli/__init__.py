"""The `tssl` command: options, progress, tables and exit codes."""
