"""Lets `trust_remote_code=True` find the classes of the installed numvalue package."""

try:
    from numvalue import NumValueConfig, NumValueForCausalLM
except ModuleNotFoundError as error:
    raise ImportError(
        "This checkpoint needs numvalue, which is not on PyPI. Install it from its repository: pip install PATH_OR_GIT_URL"
    ) from error
