"""Progress on standard error, which leaves standard output to results."""

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, TimeElapsedColumn

stderr = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


def progress_bar(*, show: bool = True) -> Progress:
    """A bar that vanishes when it is done. A log file gets none."""
    return Progress(
        *Progress.get_default_columns(),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
        console=stderr,
        transient=True,
        redirect_stdout=False,
        refresh_per_second=2,
        disable=not (show and stderr.is_terminal),
    )
