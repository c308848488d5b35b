"""`quivers calibrate`: check that fits recover values drawn from the model's own prior."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import click

from quivers.cli.common import (
    FILE,
    MODEL,
    OUTPUT,
    after_saving,
    echo_json,
    input_of,
    note,
    plain_warnings,
    refuse_overwriting,
)

NOT_CALIBRATED = 3


@click.command()
@click.argument("model", type=MODEL)
@click.argument("data", type=FILE, nargs=-1)
@click.option("--json", "as_json", is_flag=True, help="Print the verdict and every test as one JSON object.")
@click.option("--plot", type=OUTPUT, help="Save a figure of rank histograms.")
@click.option("--replications", default=200, show_default=True, type=click.IntRange(10), help="Data sets to fit.")
@click.option("--max-seconds", default=60.0, show_default=True, help="As for `quivers fit`, in each replication.")
@click.option("--seed", default=0, show_default=True, type=click.IntRange(0))
def calibrate(model: Path, data: tuple[Path, ...], as_json: bool, plot: Path | None, **options: Any) -> None:
    """Check by simulation that fits of MODEL are right. DATA holds the predictors and sizes, if it needs any.

    It fits many data sets drawn from the prior, and tests that the true values rank uniformly among the draws. If they
    do not, it says why and exits with status 3.
    """
    refuse_overwriting([plot], [model, *data])
    from quivers.data import read_data
    from quivers.dsl import load
    from quivers.inference import calibration

    morphism = load(model).morphism
    with plain_warnings():
        table = read_data(data)
        result = calibration.calibrate(morphism, table, x=input_of(morphism, table), **options)
        with after_saving((plot, result.plot)):
            if as_json:
                echo_json(result.as_dict())
            else:
                click.echo(result.report())
            for warning in result.warnings:
                note(f"Warning: {warning}")
    click.get_current_context().exit(0 if result.passed else NOT_CALIBRATED)
