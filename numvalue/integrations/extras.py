"""The error for an extra that is not installed."""

from importlib.util import find_spec


def require(module: str, extra: str) -> None:
    if find_spec(module) is None:
        raise ModuleNotFoundError(
            f"numvalue.integrations.{module} needs the {extra} extra. numvalue is not on PyPI, so run "
            f"pip install 'PATH_TO_CLONE[{extra}]' or pip install 'numvalue[{extra}] @ git+REPOSITORY_URL'.",
            name=module,
        )
