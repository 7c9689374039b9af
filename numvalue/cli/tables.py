"""`numvalue fit` and `numvalue predict`."""

import json
from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from rich.console import Console

from numvalue.cli.shared import AsJson, Plugins, Settings, one_process, overrides_of
from numvalue.console import stderr

Table = Annotated[Path, typer.Argument(metavar="TABLE", help="A CSV, TSV or Parquet file, or an Excel workbook.")]
Decimal = Annotated[
    Literal["point", "comma"] | None, typer.Option(help="The file's decimal mark. By default its numbers tell.")
]


def fit(
    table: Table,
    target: Annotated[str, typer.Option(metavar="COLUMN", help="The column with the quantity to predict.")],
    out: Annotated[Path, typer.Option(metavar="RUN", help="A new folder for the models and their scores.")],
    ignore: Annotated[
        list[str] | None, typer.Option(metavar="COLUMN", help="Do not learn from this column. May be repeated.")
    ] = None,
    holdout: Annotated[float, typer.Option(help="The share of rows kept for the scores. 0 learns from all.")] = 0.2,
    backbone: Annotated[
        str | None, typer.Option(help="A pretrained causal LM to tune with LoRA. By default small new models.")
    ] = None,
    models: Annotated[int | None, typer.Option(min=1, help="How many to average: 3, or 1 with --backbone.")] = None,
    max_steps: Annotated[int | None, typer.Option(min=1, help="For each model. By default by the rows.")] = None,
    seed: Annotated[int, typer.Option(min=0, max=2**32 - 1, help="For the held-out rows and for training.")] = 0,
    blend: Annotated[bool, typer.Option(help="Also draw on boosted trees and ridge, as far as they help.")] = True,
    decimal: Decimal = None,
    settings: Settings = None,
    as_json: AsJson = False,
    plugins: Plugins = None,
) -> None:
    """Learn a quantity from a table, and report its error and the columns that matter."""
    from numvalue.tabular import facts, run

    one_process("fit")
    overrides = overrides_of(settings, None) or None
    chosen = facts.Settings(
        backbone=backbone, n_models=models, max_steps=max_steps, random_state=seed, overrides=overrides, blend=blend
    )
    print_scores(run.fit_file(table, target, out, chosen, holdout, ignore or [], decimal), as_json)
    stderr.print(f"Saved in {out}")


def predict(
    run: Annotated[Path, typer.Argument(metavar="RUN", help="A folder from numvalue fit.")],
    table: Table,
    out: Annotated[Path, typer.Option(metavar="FILE", help="A new CSV, TSV or Parquet file.")],
    interval: Annotated[float, typer.Option(help="The share of true values that low to high should hold.")] = 0.9,
    decimal: Decimal = None,
    plugins: Plugins = None,
) -> None:
    """Write a table's rows, in order, with prediction, low and high."""
    from numvalue.tabular.run import predict_file

    one_process("predict")
    stderr.print(f"Wrote {predict_file(run, table, out, interval, decimal)} rows to {out}")


def print_scores(results: dict[str, Any], as_json: bool) -> None:
    from numvalue.tabular import report

    if as_json:
        print(json.dumps(results, indent=2))
    else:
        Console().print(*report.tables(results))
