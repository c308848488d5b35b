"""Feed generated and mutated programs and data to the compiler. `python -m fuzz --help` describes a long run."""
