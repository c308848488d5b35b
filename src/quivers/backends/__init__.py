"""The two back ends of the IR: torch, which defines its meaning, and native code."""
