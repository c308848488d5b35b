"""Compiled work on draws. It has its own folder, as any edit in a folder compiles its code again."""
