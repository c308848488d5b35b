"""The two lowerings of the IR: torch, which defines its meaning, and native code."""
