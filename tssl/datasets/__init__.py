"""These modules read and write dataset tables, which give each video a label, a split and a group."""
