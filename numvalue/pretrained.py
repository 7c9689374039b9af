"""`from_pretrained`, with no remote code unless it is asked for, and one message for each failure."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoTokenizer,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)
from transformers.utils import ADAPTER_CONFIG_NAME, CONFIG_NAME, cached_file

from numvalue.errors import NumValueError
from numvalue.modeling.adapters import origin

Source = str | os.PathLike[str]

#: A folder that has one of these holds a model: a checkpoint or an adapter.
MODEL_MARKS = (CONFIG_NAME, ADAPTER_CONFIG_NAME)
_HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")


def hub_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Those that say where files are, and how to fetch them."""
    return {name: options[name] for name in _HUB_OPTIONS if name in options}


def load_model(source: Source, **options: Any) -> PreTrainedModel:
    with loading("model", source):
        model = AutoModelForCausalLM.from_pretrained(source, **{"trust_remote_code": False, **options})
    if not Path(source).is_dir():  # the hub's cache names each folder after its commit
        config = find_file(source, CONFIG_NAME, **{**options, "local_files_only": True, "force_download": False})
        commits = [folder.name for folder in config.parents if folder.parent.name == "snapshots"] if config else []
        origin(model).revision = commits[0] if commits else options.get("revision")
    return model


def load_config(source: Source, **options: Any) -> PreTrainedConfig:
    trust = options.get("trust_remote_code", False)
    with loading("model", source):
        return AutoConfig.from_pretrained(source, trust_remote_code=trust, **hub_options(options))


def load_tokenizer(source: Source, *, alone: bool = False, **options: Any) -> PreTrainedTokenizerBase:
    """`alone` where no model's config lies beside it. Offline, transformers would fail to look for one."""
    trust, config = options.get("trust_remote_code", False), PreTrainedConfig() if alone else None
    with loading("tokenizer", source):
        return AutoTokenizer.from_pretrained(source, config=config, trust_remote_code=trust, **hub_options(options))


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
            f"{source} is an adapter, so it cannot be a backbone. Merge it first: open it with numvalue.load, "
            "and save model.merge_and_unload() and the tokenizer to a new folder."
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
        folder = Path(source)
        if not folder.is_dir():
            problem = "there is no such folder, and no such model could be fetched from the hub. Check the name"
        elif what == "model" and (folder / "recipe.yaml").exists() and not has_model(folder):
            problem = f"its training has not finished. Go on with: numvalue train --out {source} --resume"
        else:
            cause = " ".join(str(error).split())
            problem = f"it is missing or damaged, so save it again with save_pretrained. transformers says: {cause}"
        raise NumValueError(f"Cannot load a {what} from {source}: {problem.rstrip('.')}.") from error
