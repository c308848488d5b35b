"""`python -m quivers` is the `quivers` command."""

from quivers.cli import main

main(prog_name="quivers")
