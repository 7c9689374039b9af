"""`numvalue eval`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import numvalue
from numvalue.cli.shared import AsJson, Plugins, Source, load, print_results
from numvalue.cli.tables import print_scores
from numvalue.console import stderr
from numvalue.errors import NumValueError
from numvalue.folders import claimed, new_folder, read_json, unused

if TYPE_CHECKING:
    from numvalue.data.corpus import Corpus

_POOL = 1 << 20  # characters in memory at once
_DATA = "JSON Lines, CSV, Parquet or official NUPA. By default the run's own test set."
_OWN = "By default the run's own, or else"


def command(
    run: Source,
    data: Annotated[Path | None, typer.Option(metavar="FILE", help=_DATA)] = None,
    out: Annotated[Path | None, typer.Option(help="Where the predictions go. By default a new folder in RUN.")] = None,
    tasks: Annotated[str | None, typer.Option(help="Only these tasks, with commas; 'base' is NUPA's 41.")] = None,
    min_length: Annotated[int | None, typer.Option(help="Only items of this length or more.")] = None,
    max_length: Annotated[int | None, typer.Option(help="Only items of this length or less.")] = None,
    per_length: Annotated[int | None, typer.Option(min=1, help="Sample this many of each task and length.")] = None,
    prompt_column: Annotated[str | None, typer.Option(help=f"The prompts' column in --data. {_OWN} prompt.")] = None,
    completion_column: Annotated[
        str | None, typer.Option(help=f"The answers' column in --data. {_OWN} completion.")
    ] = None,
    chat: Annotated[
        bool | None, typer.Option(help="Ask each prompt as a user's turn, in the chat template. By default as trained.")
    ] = None,
    limit: Annotated[
        int | None, typer.Option(min=1, help="Only this many items: a fixed sample, or a text's first documents.")
    ] = None,
    max_new_tokens: Annotated[
        int | None, typer.Option(min=1, help="The most tokens of an answer. By default it follows the reference's.")
    ] = None,
    perplexity: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Score this raw text, or folder of it, in bits per byte.")
    ] = None,
    text_column: Annotated[str | None, typer.Option(help="The column of that text, in rows. By default text.")] = None,
    window: Annotated[
        int | None, typer.Option(min=2, help=f"That text's tokens in one pass. {_OWN} the context, up to 1024.")
    ] = None,
    batch_size: Annotated[int, typer.Option(min=1, help="Prompts answered at once.")] = 64,
    as_json: AsJson = False,
    plugins: Plugins = None,
) -> None:
    """Score any causal LM by generating, and save every prediction. Or score a text by its likelihood."""
    from numvalue import processes
    from numvalue.cli.examples import load_with_examples
    from numvalue.data.corpus import TEXT, Corpus
    from numvalue.eval.text import TEXT_FILE
    from numvalue.pretrained import REGRESSOR_FILE

    chosen: dict[str, Any] = {"tasks": tasks, "min_length": min_length, "max_length": max_length}
    chosen |= {"per_length": per_length, "max_new_tokens": max_new_tokens}
    for_prompts = any((*chosen.values(), prompt_column, completion_column, chat))
    if Path(run, REGRESSOR_FILE).exists():
        from numvalue.tabular.run import score_file

        if any((for_prompts, out, limit, perplexity, text_column, window)):
            raise NumValueError(f"{run} holds a table's models. For those, eval takes only --data and --json.")
        return print_scores(score_file(Path(run), data), as_json)
    processes.join()
    if perplexity is not None or (data is None and Path(run, TEXT_FILE).is_file()):
        if data is not None or for_prompts:
            raise NumValueError(
                "Raw text is scored without prompts. Leave out their options, or give only --data FILE."
            )
        corpus = Corpus(perplexity or Path(run, TEXT_FILE), text_column or TEXT)
        return _score_text(run, corpus, limit, window, batch_size, out, as_json)
    if text_column or window:
        raise NumValueError("--text-column and --window are for raw text. Name it with --perplexity FILE.")
    default = Path(run if Path(run).is_dir() else "runs", "eval")
    with processes.together():
        if out:
            unused(out)
        columns = {"prompt_column": prompt_column, "completion_column": completion_column}
        examples, model, tokenizer = load_with_examples(run, data, chat, **columns)
    folder = out or processes.on_main(lambda: new_folder(default))
    try:
        chosen |= {"limit": limit, "batch_size": batch_size}
        results = numvalue.evaluate(model, tokenizer, examples, **chosen, out=folder, sharded=True)
    except NumValueError:
        if not out and processes.is_main():
            folder.rmdir()
        raise
    if processes.is_main():
        _add_trained_lengths(results, Path(run), folder)
        print_results(results, as_json)
        stderr.print(f"Scored {results['items']} of {results['items_offered']} items. The predictions are in {folder}")


def _add_trained_lengths(results: dict[str, Any], run: Path, out: Path) -> None:
    """Where the run's own results have them, with the plot that shows them."""
    from numvalue.eval import report
    from numvalue.training import record

    try:
        stored = read_json(run / report.RESULTS_FILE, report.FORMAT_VERSION, "cannot be read")
    except NumValueError:  # a checkpoint has none, and those of raw text are of another format
        return
    if lengths := stored.get("trained_lengths"):
        results["trained_lengths"] = lengths
        report.save(results, out)
        record.write_plot(out, results)


def _score_text(
    run: str, corpus: "Corpus", limit: int | None, window: int | None, batch_size: int, out: Path | None, as_json: bool
) -> None:
    from numvalue import processes
    from numvalue.data.commas import warn_of_series
    from numvalue.data.corpus import files_of, first_documents, pools, survey
    from numvalue.eval import report, text

    with processes.together():
        if out:
            unused(out)
        files_of(Path(str(corpus)), quiet=False)
        if not survey(first_documents(corpus.passages(), limit), 1).characters:  # a bad file is refused before the load
            raise NumValueError(f"{corpus} has no text. Name a file that has some.")
        warn_of_series((str(corpus), each.text) for each in first_documents(corpus.passages(), limit))
        window = window or text.trained_window(Path(run))
        model, tokenizer = load(run)
    groups = ([each.text for each in pool] for pool in pools(first_documents(corpus.passages(), limit), _POOL))
    window = window or text.usual_window(model)
    results = text.score_text(model, tokenizer, groups, window=window, batch_size=batch_size, progress=True)
    if processes.is_main():
        print_results(results, as_json)
        if out:
            with claimed(out):
                report.save(results, out)
