"""`quivers fit`: fit a model and print the summary of its posterior."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import click

from quivers.cli.common import (
    FILE,
    INTERRUPTED,
    MODEL,
    OUTPUT,
    after_saving,
    check_shown,
    echo_json,
    input_of,
    note,
    plain_warnings,
    refuse_overwriting,
)

NOT_CONVERGED = 3


@click.command()
@click.argument("model", type=MODEL)
@click.argument("data", type=FILE, nargs=-1)
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object, keyed by variable.")
@click.option("--show", multiple=True, metavar="NAME", help="Summarise this latent, index or `let`. May be repeated.")
@click.option("--output", type=OUTPUT, help="Save the result as NetCDF, for `quivers predict` and ArviZ.")
@click.option("--plot", type=OUTPUT, help="Save a figure of traces, posteriors and a predictive check.")
@click.option("--method", type=click.Choice(["nuts", "svi"]), default="nuts", show_default=True)
@click.option("--guide", default="auto", help="For SVI: normal, multivariate, low_rank, laplace or map.")
@click.option("--draws", "num_samples", type=click.IntRange(1), help="Draws in each chain of the first run.")
@click.option("--warmup", "num_warmup", type=click.IntRange(0), help="Warm-up draws in each chain of the first run.")
@click.option("--chains", "num_chains", default=4, show_default=True, type=click.IntRange(2))
@click.option("--target-accept", default=0.8, show_default=True, help="For the first run.")
@click.option("--max-seconds", default=600.0, show_default=True, help="Start no further run that would end after this.")
@click.option("--seed", default=0, show_default=True, type=click.IntRange(0))
def fit(
    model: Path,
    data: tuple[Path, ...],
    as_json: bool,
    show: tuple[str, ...],
    output: Path | None,
    plot: Path | None,
    **options: Any,
) -> None:
    """Fit MODEL, a .qvr file or a name from the gallery, to the tables in DATA.

    It runs until the chains converge. If they do not, it says why and exits with status 3.
    """
    refuse_overwriting([output, plot], [model, *data])
    from quivers.data import read_data
    from quivers.dsl import load
    from quivers.inference import Interrupted, fitting
    from quivers.results import summary

    morphism = load(model).morphism
    check_shown(show, morphism.outline.named)
    with plain_warnings():
        table = read_data(data)
        try:
            result = fitting.fit(morphism, table, x=input_of(morphism, table), **options)
            status = 0 if result.converged else NOT_CONVERGED
        except Interrupted as interruption:
            if not interruption.result.count:
                raise
            note("Interrupted: this summarises only the finished draws.")
            result, status = interruption.result, INTERRUPTED
        with after_saving((output, result.save), (plot, result.plot)):
            for line in result.notes:
                note(line)
            rows = result.summary(show or None)
            if not result.converged:
                (note if as_json else click.echo)(summary.NOT_CONVERGED)
            if as_json:
                echo_json(dict(rows))
            else:
                click.echo(rows.table())
            for warning in result.warnings:
                note(f"Warning: {warning}")
    click.get_current_context().exit(status)
