"""Results outside Quivers: in ArviZ, in a file, and as a figure."""
