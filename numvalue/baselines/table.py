"""The rivals by name, and how a checkpoint says which one it was trained with."""

from collections.abc import Mapping
from typing import Any

from pydantic import ValidationError

from numvalue.baselines.base import Rival
from numvalue.baselines.bittokens import BitTokens
from numvalue.baselines.fone import FoNE
from numvalue.baselines.numerologic import NumeroLogic
from numvalue.baselines.positions import Abacus, Places
from numvalue.baselines.reversal import Reversed
from numvalue.baselines.xval import XVal
from numvalue.errors import NumValueError, check_version, suggest

FORMAT_VERSION = 1
CONFIG_KEY = "numvalue_rival"
RIVALS: dict[str, type[Rival]] = {
    "numerologic": NumeroLogic,
    "reversed": Reversed,
    "abacus": Abacus,
    "places": Places,
    "xval": XVal,
    "fone": FoNE,
    "bittokens": BitTokens,
}


def build_rival(name: str, options: Mapping[str, Any]) -> Rival:
    if name not in RIVALS:
        raise NumValueError(f"there is no rival method {name!r}. {suggest(str(name), RIVALS)}")
    cls = RIVALS[name]
    for key in options.keys() - cls.model_fields.keys():
        raise NumValueError(f"{name} has no option {key!r}. {suggest(str(key), cls.model_fields) or 'It takes none.'}")
    try:
        return cls(**options)
    except ValidationError as error:
        problem = error.errors()[0]
        option = "".join(f"{key} is {problem['input']!r}. " for key in problem["loc"])
        raise NumValueError(f"{name}: {option}{problem['msg'].removeprefix('Value error, ')}.") from None


def stored(name: str, rival: Rival) -> dict[str, Any]:
    return {"format_version": FORMAT_VERSION, "name": name, "options": rival.model_dump()}


def rival_of(config: Any) -> Rival | None:
    if (entry := getattr(config, CONFIG_KEY, None)) is None:
        return None
    check_version(f"The checkpoint's {CONFIG_KEY}.format_version", entry.get("format_version"), FORMAT_VERSION)
    return build_rival(entry.get("name"), entry.get("options", {}))


def refuse_rival(config: Any, what: str) -> None:
    if (entry := getattr(config, CONFIG_KEY, None)) is not None:
        raise NumValueError(
            f"This model was trained with the rival method {entry.get('name')}, so it cannot {what}. "
            "Such a model is for evaluate and complete, and their commands."
        )
