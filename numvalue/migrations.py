"""Files that an older release stored in another form than today's.

Format version 1 kept a `places` model as a rival. It is now a `NumValueForCausalLM` with `num_token=False`.
"""

import json
from pathlib import Path
from typing import Any

from transformers import PreTrainedConfig

from numvalue.baselines.positions import Places
from numvalue.baselines.table import CONFIG_KEY, rival_of
from numvalue.modeling.configuration import NumValueConfig

OLD_PLACES_KEYS = {"part.table.weight": "num_encoder.places.weight", "part.spellings": "spellings"}
_KEPT = "text_config num_token_id embedding_size embedding_rms state_size spelling_shape dtype name_or_path"


def is_old_places(config_file: Path | None) -> bool:
    stored = {} if config_file is None else json.loads(config_file.read_bytes())
    return CONFIG_KEY in stored and stored[CONFIG_KEY].get("name") == "places"


def upgraded_config(config: PreTrainedConfig) -> PreTrainedConfig:
    if not isinstance(rival_of(config), Places):
        return config
    return NumValueConfig(num_token=False, **{name: getattr(config, name) for name in _KEPT.split()})


def rename_old_keys(module: Any, weights: dict[str, Any], *_: Any) -> None:
    """A hook for `load_state_dict`, by which `Trainer` reads the checkpoints of a resumed run."""
    weights.update({new: weights.pop(old) for old, new in OLD_PLACES_KEYS.items() if old in weights})
