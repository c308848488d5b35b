"""`quivers fit`: sample a posterior and print its summary."""

from __future__ import annotations

import warnings
from pathlib import Path

import click

from quivers.cli.common import FILE, echo_json
from quivers.errors import ConvergenceWarning, QuiversError, nearest

_INTERRUPTED = 130


@click.command()
@click.argument("model", type=FILE)
@click.argument("data", type=FILE)
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object, keyed by variable.")
@click.option("--show", multiple=True, metavar="NAME", help="Summarise this latent, index or `let`. May be repeated.")
@click.option("--draws", default=2500, show_default=True, type=click.IntRange(1), help="Draws in each chain.")
@click.option("--warmup", type=click.IntRange(0), help="Warm-up draws in each chain.  [default: 400]")
@click.option("--chains", default=4, show_default=True, type=click.IntRange(1))
@click.option("--target-accept", default=0.8, show_default=True, help="Raise it if draws diverge.")
@click.option("--seed", default=0, show_default=True, type=click.IntRange(0))
def fit(
    model: Path,
    data: Path,
    as_json: bool,
    show: tuple[str, ...],
    draws: int,
    warmup: int | None,
    chains: int,
    target_accept: float,
    seed: int,
) -> None:
    """Sample the posterior of MODEL, a .qvr file, given DATA, a CSV, TSV or JSON file."""
    from quivers.data import read_table
    from quivers.dsl import load
    from quivers.inference import MCMC, Interrupted, NUTSKernel
    from quivers.inference.nuts import DEFAULT_WARMUP

    morphism = load(model).morphism
    for name in show:
        if name not in morphism.outline.named:
            raise QuiversError(f"The program has no `{name}` to show.", hint=nearest(name, morphism.outline.named))
    mcmc = MCMC(
        NUTSKernel(target_accept=target_accept), DEFAULT_WARMUP if warmup is None else warmup, draws, chains, seed
    )
    status = 0
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)
        warnings.showwarning = lambda message, *_, **__: click.echo(f"Warning: {message}", err=True)
        try:
            result = mcmc.run(morphism, None, read_table(data))
        except Interrupted as interruption:
            click.echo("Interrupted: this summarises only the finished draws.", err=True)
            result, status = interruption.result, _INTERRUPTED
    summary = result.summary(show or None)
    if as_json:
        echo_json(dict(summary))
    else:
        click.echo(summary.table())
    for warning in summary.warnings:
        click.echo(f"Warning: {warning}", err=True)
    click.get_current_context().exit(status)
