"""Adapters for other libraries. Each needs an extra, and is imported by its own name."""

from importlib.util import find_spec


def require(module: str, extra: str) -> None:
    """Name the extra, if it is not installed."""
    if find_spec(module) is None:
        raise ModuleNotFoundError(
            f"numvalue.integrations.{module} needs the {extra} extra. numvalue is not on PyPI, so run "
            f"pip install 'PATH_TO_CLONE[{extra}]' or pip install 'numvalue[{extra}] @ git+REPOSITORY_URL'.",
            name=module,
        )
