"""This package is the `tssl` command. It handles options, progress, tables and exit codes."""
