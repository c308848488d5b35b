"""Compiled parts of the diagnostics. They have their own folder, as any edit in a folder compiles its code again."""
