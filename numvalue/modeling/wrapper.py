"""What every model of ours that wraps a backbone has in common."""

import inspect
from collections.abc import Sequence
from functools import cached_property
from typing import Any, ClassVar

from torch import nn
from transformers import CONFIG_MAPPING, AutoConfig, AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel

from numvalue.errors import NumValueError
from numvalue.modeling.workarounds import CACHE, separate_decorators

_TOKEN_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")


class WrapperConfig(PreTrainedConfig):
    """A config around the backbone's own, which is `text_config`, with what was measured of the backbone.

    `embedding_size` and `embedding_rms` are the width and the typical size of its token embeddings, and `state_size`
    is the width of what its output layer reads. `spelling_shape` is that of the table by which digits are read from
    ids. `num_token_id` is -1 where no token stands for a number.
    """

    sub_configs: ClassVar = {"text_config": AutoConfig}
    has_no_defaults_at_init = True

    def __init__(
        self,
        text_config: PreTrainedConfig | dict[str, Any] | None = None,
        num_token_id: int = -1,
        embedding_size: int = 0,
        embedding_rms: float = 1.0,
        state_size: int = 0,
        spelling_shape: Sequence[int] = (0, 0),
        **kwargs: Any,
    ) -> None:
        if isinstance(text_config, dict):
            if (model_type := text_config.get("model_type")) not in CONFIG_MAPPING:
                raise NumValueError(
                    f"This transformers does not know the backbone's model_type {model_type!r}. "
                    "Upgrade it, or first import the module that registers that type."
                )
            text_config = CONFIG_MAPPING[model_type](**text_config)
        elif text_config is not None:
            # The base class hands these down. Its None would leave a live backbone without a causal mask.
            kwargs.setdefault("attn_implementation", text_config._attn_implementation)
            kwargs.setdefault("experts_implementation", text_config._experts_implementation)
        self.text_config: Any = text_config
        for name in _TOKEN_IDS:
            kwargs.setdefault(name, getattr(text_config, name, None))
        self.num_token_id, self.spelling_shape = num_token_id, list(spelling_shape)
        self.embedding_size, self.embedding_rms, self.state_size = embedding_size, embedding_rms, state_size
        super().__init__(**kwargs)

    def to_diff_dict(self) -> dict[str, Any]:
        """What is saved, less the backbone's folder: a shared checkpoint must not show its maker's paths."""
        saved: dict[str, Any] = super().to_diff_dict()
        (saved.get("text_config") or {}).pop("_name_or_path", None)
        return saved

    def get_text_config(self, *args: Any, **kwargs: Any) -> PreTrainedConfig:
        """The config that holds `vocab_size` and the like, also where the backbone nests it once more."""
        return self if self.text_config is None else self.text_config.get_text_config(*args, **kwargs)

    vocab_size = property(lambda self: self.text_config.get_text_config().vocab_size)
    hidden_size = property(lambda self: self.text_config.get_text_config().hidden_size)
    max_position_embeddings = property(lambda self: self.text_config.get_text_config().max_position_embeddings)


class Wrapper(PreTrainedModel):
    """A model whose token embeddings and output layer are those of its `backbone`."""

    backbone: Any
    base_model_prefix = ""  # `base_model` stays the wrapper: a trainer that reached past it would skip our parts
    supports_gradient_checkpointing = True
    # The backbone checks for itself what it supports.
    _supports_sdpa = _supports_flash_attn = _supports_flex_attn = _supports_attention_backend = True

    def __init__(self, config: WrapperConfig, backbone: PreTrainedModel | None = None) -> None:
        super().__init__(config)
        self.backbone = AutoModelForCausalLM.from_config(config.text_config) if backbone is None else backbone
        separate_decorators(self.backbone)

    def initialize_weights(self) -> None:
        """Fill what `from_pretrained` did not find in the checkpoint: the backbone's non-persistent buffers."""
        self.backbone.initialize_weights()

    def init_weights(self) -> None:
        """Leave the weights alone: each part comes initialised, and a live backbone's are the user's."""

    @classmethod
    def register_for_auto_class(cls, auto_class: object = None) -> None:
        """Do nothing, as `NumValueConfig` does."""

    @classmethod
    def _can_set_experts_implementation(cls) -> bool:
        return True

    @cached_property
    def _takes_cache(self) -> bool:
        """RWKV's state, for one, is no `Cache`. Such a backbone reads the whole text at each step."""
        return not {CACHE, "past_key_values"}.isdisjoint(inspect.signature(self.backbone.forward).parameters)

    def _supports_default_dynamic_cache(self) -> bool:
        return bool(self.backbone._supports_default_dynamic_cache())

    def get_input_embeddings(self) -> Any:
        return self.backbone.get_input_embeddings()

    def set_input_embeddings(self, value: nn.Module) -> None:
        self.backbone.set_input_embeddings(value)

    def get_output_embeddings(self) -> Any:
        return self.backbone.get_output_embeddings()

    def set_output_embeddings(self, value: nn.Module) -> None:
        self.backbone.set_output_embeddings(value)
