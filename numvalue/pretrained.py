"""`from_pretrained`, with no remote code unless it is asked for, one message for each failure, and a model's origin."""

import json
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

from safetensors import SafetensorError
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase
from transformers.models.auto import AutoConfig, AutoModelForCausalLM, AutoTokenizer
from transformers.utils import ADAPTER_CONFIG_NAME, CONFIG_NAME, GENERATION_CONFIG_NAME, cached_file

from numvalue.devices import keep_first_loaded
from numvalue.errors import NumValueError, explaining
from numvalue.migrations import OLD_PLACES_KEYS, is_old_places, upgraded_config
from numvalue.modeling.model import NumValueForCausalLM
from numvalue.tokenization.tokenizer import guard_added_tokens

Source = str | os.PathLike[str]

#: A folder that has one of these holds a model: a checkpoint or an adapter.
MODEL_MARKS = (CONFIG_NAME, ADAPTER_CONFIG_NAME)
REGRESSOR_FILE = "regressor.json"  #: marks the folder of a fitted table
EXPORT_KEY = "numvalue_export"  #: in a config, marks a backbone that was exported for another engine
_HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")
_SAMPLED_MATRICES, _SAMPLED_VALUES = 16, 8


class Origin:
    """What `attach` or `load` knew, and a model does not keep. An adapter is saved with it."""

    def __init__(self, revision: str | None = None, tokenizer: Any = None) -> None:
        self.revision, self.tokenizer = revision, tokenizer
        self.subfolder: str | None = None
        self.sample: dict[str, list[float]] = {}  #: of its weights, as they were then

    def __deepcopy__(self, memo: Any) -> Self:
        return self


def origin(model: nn.Module) -> Origin:
    known: Origin = vars(model).setdefault("_numvalue_origin", Origin())
    return known


def note_weights(model: nn.Module) -> None:
    """So that an adapter can tell when they have been trained or merged into since."""
    origin(model).sample = origin(model).sample or sample_weights(model)


def sample_weights(model: nn.Module) -> dict[str, list[float]]:
    """The first values of some matrices. Our own parts are left out, since an adapter has its own."""
    parts = tuple(f"{name}." for name in model.parts()) if isinstance(model, NumValueForCausalLM) else ()
    matrices = [
        (name, values)
        for name, weight in model.named_parameters()
        if weight.ndim == 2 and not name.startswith(parts) and (values := first_values(weight))
    ]
    return dict(matrices[:: len(matrices) // _SAMPLED_MATRICES + 1])


def first_values(weight: Tensor) -> list[float] | None:
    """None where the values cannot be read: quantised, sharded or offloaded."""
    if type(weight) is not nn.Parameter or not weight.is_floating_point() or weight.is_meta:
        return None
    return weight.detach()[0, :_SAMPLED_VALUES].float().tolist()


def shipped(source: Source) -> Source:
    """The folder of a model that comes with the package, if `source` names one and is no folder itself."""
    ours = {path.name: path for path in Path(__file__).with_name("models").glob("*/")}
    return source if Path(source).exists() else ours.get(os.fspath(source), source)


def hub_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Those that say where files are, and how to fetch them."""
    return {name: options[name] for name in _HUB_OPTIONS if name in options}


def backbone_tokenizer(backbone: PreTrainedModel, options: dict[str, Any]) -> Any:
    """From the same place as a backbone that `load_model` gave."""
    place = {"revision": origin(backbone).revision, "subfolder": origin(backbone).subfolder or ""}
    return load_tokenizer(backbone.name_or_path, **{**options, **place})


def refuse_loading_info(options: Mapping[str, Any]) -> None:
    if options.get("output_loading_info"):
        raise NumValueError(
            "numvalue returns a model and its tokenizer, and so cannot take output_loading_info. Leave it out: "
            "transformers logs missing and unexpected weights anyway, and from_pretrained takes that option."
        )


def load_model(source: Source, **options: Any) -> PreTrainedModel:
    source = shipped(source)
    refuse_loading_info(options)
    with loading("model", source):
        config_file = find_file(source, CONFIG_NAME, **options)
        if path := find_file(source, GENERATION_CONFIG_NAME, **options):  # transformers would pass over a damaged one
            with explaining(f"{path} is damaged:", "Restore it, or delete it to get the defaults.", ValueError):
                json.loads(path.read_bytes())
        if old := is_old_places(config_file):
            config = options.pop("config", None) or load_config(source, **options)
            config.update({name: options.pop(name) for name in vars(config).keys() & options.keys() - {"dtype"}})
            options.update(config=config, key_mapping=OLD_PLACES_KEYS)
        cls: Any = NumValueForCausalLM if old else AutoModelForCausalLM
        model: PreTrainedModel = cls.from_pretrained(source, **{"trust_remote_code": False, **options})
    if hasattr(model.config, EXPORT_KEY):
        raise NumValueError(
            f"{source} was exported for vLLM, and here its numbers would have no values. Use its source."
        )
    if old:
        model._weight_conversions = None  # or else save_pretrained would bring the old keys back
    keep_first_loaded(model)
    origin(model).subfolder = options.get("subfolder") or None
    if not Path(source).is_dir():  # the hub's cache names each folder after its commit
        commits = [each.name for each in config_file.parents if each.parent.name == "snapshots"] if config_file else []
        origin(model).revision = commits[0] if commits else options.get("revision")
    return model


def load_config(source: Source, **options: Any) -> PreTrainedConfig:
    source, trust = shipped(source), options.get("trust_remote_code", False)
    with loading("model", source):
        return upgraded_config(AutoConfig.from_pretrained(source, trust_remote_code=trust, **hub_options(options)))


def load_tokenizer(source: Source, *, alone: bool = False, **options: Any) -> PreTrainedTokenizerBase:
    """`alone` where no model's config lies beside it. Offline, transformers would fail to look for one."""
    trust = options.get("trust_remote_code", False)
    with loading("tokenizer", source):
        # By the model's type, transformers may pick another class than the saved one, which then rebuilds the
        # vocabulary. That mends old files on the hub, but one with a "backend" was saved by transformers 5 as it ran.
        settings = find_file(source, "tokenizer_config.json", **options)
        exact = settings is not None and "backend" in json.loads(settings.read_bytes())
        config = PreTrainedConfig() if alone or exact else None
        tokenizer = AutoTokenizer.from_pretrained(
            source, config=config, trust_remote_code=trust, **hub_options(options)
        )
    guard_added_tokens(tokenizer)
    return tokenizer


def find_file(source: Source, name: str, **options: Any) -> Path | None:
    """The local copy of a file in a folder or on the hub, or None if there is none to be had."""
    try:
        path = cached_file(source, name, **hub_options(options))
    except (OSError, ValueError):
        return None
    return None if path is None else Path(path)


def refuse_adapter(source: Source, **options: Any) -> None:
    if find_file(source, ADAPTER_CONFIG_NAME, **options):
        raise NumValueError(
            f"{source} is an adapter, so it cannot be a backbone. Merge it first: numvalue export {source} --out DIR."
        )


def refuse_adapted(backbone: Any) -> None:
    """peft changes a model in place, so a second adapter would overwrite the first."""
    if any(hasattr(module, "base_layer") for module in getattr(backbone, "modules", tuple)()):
        raise NumValueError("This backbone holds an adapter already. Load a fresh copy of it, or merge that adapter.")


def has_model(folder: Path) -> bool:
    return any((folder / name).exists() for name in MODEL_MARKS)


@contextmanager
def loading(what: str, source: Source) -> Iterator[None]:
    """Turn the failures of `from_pretrained` into one message."""
    try:
        yield
    except NumValueError:
        raise
    except (TypeError, RuntimeError) as error:
        if "unexpected keyword argument" in str(error):
            problem = f"{error}. Remove that option; those of attach are for a numvalue checkpoint"
        elif "ignore_mismatched_sizes" in str(error):
            problem = "its weights have other sizes than these options ask for. Keep the sizes, tfidf's buffer_size too"
        else:
            raise
        raise NumValueError(f"Cannot load a {what} from {source}: {problem}.") from error
    except (OSError, ValueError, SafetensorError) as error:
        folder, cause = Path(source), " ".join(str(error).split())
        if isinstance(error, ValueError) and re.search(r"\b(offload|offload_folder|device_map)\b", cause):
            problem = f"this device_map does not work, so change it or leave it out. transformers says: {cause}"
        elif not folder.is_dir():
            problem = f"there is no such folder, and loading it from the hub failed. transformers says: {cause}"
        elif (folder / REGRESSOR_FILE).exists():
            problem = "it holds a table's models. Use numvalue predict, or NumValueRegressor.load"
        elif what == "model" and (folder / "recipe.yaml").exists() and not has_model(folder):
            problem = "its training has not finished. Name one of its checkpoint-N folders, or go on with: "
            problem += f"numvalue train --out {source} --resume"
        else:
            problem = f"it is missing or damaged, so save it again with save_pretrained. transformers says: {cause}"
        raise NumValueError(f"Cannot load a {what} from {source}: {problem.rstrip('.')}.") from error
