"""Dataset tables: which videos have which label, split and group."""
