"""The options of `place_attention`. `docs/place-attention.md` explains them."""

from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel, NonNegativeInt, StrictBool, ValidationError

from numvalue.errors import NumValueError, suggest


class PlaceOptions(BaseModel):
    bias: StrictBool = True
    shared_position: StrictBool = True
    relative_length: StrictBool = True
    global_heads: NonNegativeInt = 1
    left_heads: NonNegativeInt = 1
    below: NonNegativeInt = 5
    above: NonNegativeInt = 2

    @classmethod
    def resolve(cls, given: bool | Mapping[str, Any]) -> Any:
        """False, or every option by name, so that a checkpoint does not depend on the defaults."""
        if not isinstance(given, Mapping):
            return given and cls().model_dump()
        for name in given.keys() - cls.model_fields.keys():
            hint = f"{suggest(str(name), cls.model_fields)} A recipe also takes 'optional'."
            raise NumValueError(f"place_attention has no option {name!r}. {hint}")
        try:
            return cls(**given).model_dump()
        except ValidationError as error:
            problem = error.errors()[0]
            raise NumValueError(
                f"place_attention's {problem['loc'][0]} is {problem['input']!r}. {problem['msg']}."
            ) from None
