"""The text of a program and its tree. Nothing here imports torch."""
