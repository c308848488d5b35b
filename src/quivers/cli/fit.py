"""`quivers fit` summarises a posterior, and `quivers calibrate` checks that fits recover draws from the prior."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import click

from quivers.cli.common import (
    DATA,
    FAMILY,
    FORMAT,
    INTERRUPTED,
    MODEL,
    MODEL_OR_FORMULA,
    OUTPUT,
    PICTURE,
    SEED,
    UNRELIABLE,
    after_saving,
    check_shown,
    echo_json,
    echo_table,
    input_of,
    note,
    plain_warnings,
    probability,
    refuse_overwriting,
    warn,
)


@click.command()
@click.argument("model", type=MODEL_OR_FORMULA)
@DATA
@FAMILY
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object, keyed by variable.")
@click.option("--show", multiple=True, metavar="NAME", help="Summarise this latent, index or `let`. May be repeated.")
@click.option("--output", type=OUTPUT, help="Save the result as NetCDF, for `quivers predict` and ArviZ.")
@click.option("--plot", type=PICTURE, help="Save a figure of traces, posteriors and a predictive check.")
@click.option("--method", type=click.Choice(["nuts", "svi", "pathfinder"]), default="nuts", show_default=True)
@click.option("--guide", default="auto", help="For SVI: normal, multivariate, low_rank, laplace or map.")
@click.option("--device", help="Compute the density on this device, such as cuda or cuda:1.")
@click.option("--draws", "num_samples", type=click.IntRange(1), help="Draws in each chain, to begin with.")
@click.option("--warmup", "num_warmup", type=click.IntRange(0), help="Warm-up draws in each chain.")
@click.option("--chains", "num_chains", default=4, show_default=True, type=click.IntRange(2))
@click.option("--target-accept", default=0.8, show_default=True, help="To begin with.")
@click.option("--max-seconds", default=600.0, show_default=True, help="Stop by then, and keep the draws so far.")
@click.option("--checkpoint", type=OUTPUT, help="Keep the run in this file as it goes, and resume from it.")
@probability(0.9)
@FORMAT
@SEED
def fit(
    model: Path | str,
    data: tuple[Path, ...],
    family: str | None,
    as_json: bool,
    show: tuple[str, ...],
    output: Path | None,
    plot: Path | None,
    prob: float,
    form: str | None,
    **options: Any,
) -> None:
    """Fit MODEL, a .qvr file, a name from the gallery or a formula such as 'y ~ x + (1 | g)', to the tables in DATA.

    It runs until the chains converge. If they do not, it says why and exits with status 3.
    """
    if as_json and form:
        raise click.UsageError("Give --json or --format, but not both.")
    refuse_overwriting([output, plot, options["checkpoint"]], [model, *data] if isinstance(model, Path) else data)
    from quivers.cli.first_run import compiling_aside
    from quivers.data import read_data
    from quivers.dsl import load
    from quivers.formula import with_program

    with plain_warnings():
        program, tables = with_program(load(model) if isinstance(model, Path) else model, data, family)
        catch_up = click.get_current_context().with_resource(compiling_aside(program))
        from quivers.inference import Interrupted  # Only now, as importing torch gives the others a head start.
        from quivers.inference.fit import fit as fit_model
        from quivers.results.tabular import NOT_CONVERGED

        morphism = program.morphism
        check_shown(show, morphism.outline.named)
        table = read_data(tables)
        catch_up(options["method"])
        try:
            result = fit_model(morphism, table, x=input_of(morphism, table), **options)
            status = 0 if result.converged else UNRELIABLE
        except Interrupted as interruption:
            if not interruption.result.count:
                raise
            note("Interrupted: this summarises only the finished draws.")
            result, status = interruption.result, INTERRUPTED
        with after_saving((output, result.save), (plot, result.plot)):
            for line in result.notes:
                note(line)
            rows = result.summary(show or None, prob)
            if as_json:
                if not result.converged:
                    note(NOT_CONVERGED)
                echo_json({**rows, **rows.unlisted})
                for warning in result.warnings:
                    warn(warning)
            else:
                echo_table(rows, form)
    click.get_current_context().exit(status)


@click.command()
@click.argument("model", type=MODEL)
@DATA
@click.option("--json", "as_json", is_flag=True, help="Print the verdict and every test as one JSON object.")
@click.option("--plot", type=PICTURE, help="Save a figure of rank histograms.")
@click.option("--replications", default=200, show_default=True, type=click.IntRange(10), help="Data sets to fit.")
@click.option("--max-seconds", default=60.0, show_default=True, help="As for `quivers fit`, in each replication.")
@SEED
def calibrate(model: Path, data: tuple[Path, ...], as_json: bool, plot: Path | None, **options: Any) -> None:
    """Check by simulation that fits of MODEL are right. DATA holds the predictors and sizes, if it needs any.

    It fits many data sets drawn from the prior, and tests that the true values rank uniformly among the draws. If they
    do not, it says why and exits with status 3.
    """
    refuse_overwriting([plot], [model, *data])
    from quivers.data import read_data
    from quivers.dsl import load
    from quivers.inference.calibration import run

    morphism = load(model).morphism
    with plain_warnings():
        table = read_data(data)
        result = run.calibrate(morphism, table, x=input_of(morphism, table), **options)
        with after_saving((plot, result.plot)):
            if as_json:
                echo_json(result.as_dict())
            else:
                click.echo(result.report())
            for warning in result.warnings:
                warn(warning)
    click.get_current_context().exit(0 if result.passed else UNRELIABLE)
