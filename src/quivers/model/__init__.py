"""A program at fixed sizes, as sites and factors over the IR, and the morphisms that build one."""
