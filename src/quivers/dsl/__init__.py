"""The `.qvr` language: read a file, check it, and give its programs as morphisms."""

from quivers.dsl.loader import Program, load, loads

__all__ = ["Program", "load", "loads"]
