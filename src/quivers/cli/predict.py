"""`quivers simulate` and `quivers predict`: tables of simulated values, from the prior and from a saved fit."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from quivers.cli.common import (
    DATA,
    FILE,
    FORMAT,
    MODEL,
    OUTPUT,
    SEED,
    UNRELIABLE,
    WITHOUT,
    check_shown,
    echo_json,
    echo_table,
    input_of,
    note,
    plain_warnings,
    printing,
    probability,
    refuse_overwriting,
    warn,
)

if TYPE_CHECKING:
    from quivers.results.prediction import Prediction


def _shared_options(command: Callable[..., None]) -> Callable[..., None]:
    for option in (
        SEED,
        click.option("--output", type=OUTPUT, help="Write a CSV, TSV, Parquet or JSON file instead of printing CSV."),
        click.option("--show", multiple=True, metavar="NAME", help="Give this site or `let`. May be repeated."),
        DATA,
    ):
        command = option(command)
    return command


@click.command()
@click.argument("model", type=MODEL)
@_shared_options
@click.option("--draws", default=1, show_default=True, type=click.IntRange(1), help="How many sets of data.")
@click.option("--json", "as_json", is_flag=True, help="Print every site and `let` as nested lists, keyed by name.")
def simulate(
    model: Path,
    data: tuple[Path, ...],
    show: tuple[str, ...],
    output: Path | None,
    seed: int,
    draws: int,
    as_json: bool,
) -> None:
    """Simulate data from the priors of MODEL. DATA holds the predictors, if it has any."""
    _check_output(output, as_json, [model, *data])
    from quivers.data import read_data
    from quivers.dsl import load
    from quivers.inference import Predictive

    morphism = load(model).morphism
    check_shown(show, morphism.outline.named)
    with plain_warnings():
        table = read_data(data)
        prediction = Predictive(morphism, num_samples=draws, seed=seed)(input_of(morphism, table), table)
    with printing():
        if as_json:
            values = {name: prediction[name][0] for name in show or prediction.binding.model.named}
            echo_json({name: (x if draws > 1 else x[0]).tolist() for name, x in values.items()}, indent=None)
        else:
            _write(prediction, show, output, as_draws=True)


@click.command()
@click.argument("result", type=FILE)
@_shared_options
@click.option("--steps", type=click.IntRange(1), help="Forecast this many rows, where DATA gives no new ones.")
@click.option("--along", metavar="OBJECT", help="The object that has new rows, if not the usual one.")
@click.option("--replay", is_flag=True, help="Run the training rows again, with the columns that DATA changes.")
@click.option("--draws", type=click.IntRange(1), help="Give this many draws of each row, instead of a summary.")
@click.option("--json", "as_json", is_flag=True, help="Print the summary as one JSON object, keyed by element.")
@WITHOUT
@click.option("--expected", is_flag=True, help="Give the outcome's expected value, without its noise.")
@probability(0.9)
@FORMAT
def predict(
    result: Path,
    data: tuple[Path, ...],
    show: tuple[str, ...],
    output: Path | None,
    seed: int,
    draws: int | None,
    as_json: bool,
    prob: float,
    form: str | None,
    **options: Any,
) -> None:
    """Predict the rows of DATA, or else the training rows, from the RESULT that `quivers fit --output` saved."""
    _check_output(output, as_json, [result, *data])
    if form not in (None, "csv") and (as_json or output or draws):
        raise click.UsageError("--format prints the summary, so it cannot go with --json, --output or --draws.")
    from quivers.data import read_data
    from quivers.results.result import read_result

    fitted = read_result(result)
    check_shown(show, fitted.binding.model.named)
    with plain_warnings():
        table = read_data(data)
        x = input_of(fitted.model, table) if data else None
        prediction = fitted.predict(table, x, num_samples=draws, seed=seed, **options)
    for name, labels in prediction.new_groups.items():
        note(f"{len(labels):,} of `{name}` were not in the training data, such as {labels[0]!r}.")
    with printing():
        if as_json:
            echo_json(dict(prediction.summary(show or None, prob)))
        elif form not in (None, "csv"):
            echo_table(prediction.by_row(show or None, prob), form)
        else:
            _write(prediction, show, output, as_draws=draws is not None, prob=prob)
    if not prediction.converged:
        warn("the fit did NOT CONVERGE, so do not rely on these predictions.")
        click.get_current_context().exit(UNRELIABLE)


def _check_output(output: Path | None, as_json: bool, inputs: list[Path]) -> None:
    if output and as_json:
        raise click.UsageError("--json prints to standard output, so it cannot go with --output.")
    refuse_overwriting([output], inputs)


def _write(
    prediction: Prediction, show: tuple[str, ...], output: Path | None, as_draws: bool, prob: float = 0.9
) -> None:
    from quivers.data import write_table
    from quivers.results.tables import draws_table, summary_table

    names = show or prediction.observed or [site.name for site in prediction.binding.model.sites]
    write_table(draws_table(prediction, names) if as_draws else summary_table(prediction, names, prob), output)
