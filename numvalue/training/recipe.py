"""What a recipe may say. `docs/recipes.md` explains each key."""

from dataclasses import fields
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    TypeAdapter,
    ValidationError,
    create_model,
    model_validator,
)
from transformers import TrainingArguments

from numvalue.attach import check_options
from numvalue.baselines.base import Rival
from numvalue.baselines.table import RIVALS, build_rival
from numvalue.data.nupa.answers import Sig
from numvalue.data.nupa.generator import MAX_LENGTH, stream
from numvalue.errors import suggest
from numvalue.losses.base import plain
from numvalue.losses.composite import Composite
from numvalue.modeling.options import OPTIONS

FORMAT_VERSION = 2

FOR_ALL_METHODS = ("name", "options", "losses", "cross_entropy", "split_digits")
#: Keys of `eval` that change neither the training nor the test set.
LONGER_KEYS = ("longer_lengths", "longer_per_length")
Share = Annotated[float, Field(ge=0, lt=1)]
Length = Annotated[int, Field(ge=1, le=MAX_LENGTH)]
_ARGUMENT_TYPES = {field.name: field.type for field in fields(TrainingArguments) if field.init}
_POSITIVE = (
    "per_device_train_batch_size",
    "per_device_eval_batch_size",
    "gradient_accumulation_steps",
    "num_train_epochs",
)
_NOT_IN_RECIPES = {
    "output_dir": "use --out",
    "resume_from_checkpoint": "use --resume",
    "hub_token": "the recipe is saved with the run, so set HF_TOKEN instead",
    "hub_strategy": "a run is pushed once, at its end and without its checkpoints, which hold pickles",
    "auto_find_batch_size": "choose per_device_train_batch_size",
}


def _checked_files(given: Any) -> Any:
    names = given if isinstance(given, list) else [given]
    if not (names and all(isinstance(name, str) for name in names)):
        raise ValueError("name a file, or a list of files such as [a.csv, b.csv]")
    if len(set(names)) < len(names):
        raise ValueError("a file stands twice in the list. Remove one")
    return given


Files = Annotated[str | list[str], BeforeValidator(_checked_files)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", protected_namespaces=(), allow_inf_nan=False)

    @classmethod
    def known_keys(cls) -> list[str]:
        return list(cls.model_fields)

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, given: Any) -> Any:
        for key in given if isinstance(given, dict) else ():
            if key not in cls.known_keys():
                hint = suggest(str(key), cls.known_keys()) or "The keys are those of transformers.TrainingArguments."
                raise ValueError(f"there is no key {key!r}. {hint}")
        return {} if given is None else given


class Backbone(Section):
    name: str | None = None
    fresh: bool = False
    model_type: str | None = None
    config: dict[str, Any] = {}
    init: Literal["default", "unit", "ordered_digits"] = "default"
    tokenizer: str | None = None
    max_vocab_size: PositiveInt = 2048
    dtype: Literal["float32", "bfloat16"] = "float32"
    attn_implementation: str | None = None
    revision: str | None = None

    @property
    def pretrained(self) -> bool:
        return self.name is not None and not self.fresh

    @model_validator(mode="after")
    def _check(self) -> Self:
        if (self.name is None) == (self.model_type is None):
            raise ValueError(
                "give either name (a folder or hub id) or model_type (such as llama), not both. "
                "To replace the whole section: --set 'backbone={name: distilbert/distilgpt2}'"
            )
        if self.pretrained and self.init != "default":
            raise ValueError("init would wipe pretrained weights. Remove it, or set fresh: true")
        return self


class Calculator(Section):
    """The `options` of the method `calculator`. The first three are those of `attach_calculator`."""

    threshold: Annotated[float, Field(ge=0.5, le=1)] = 0.6
    max_digits: PositiveInt = 1024
    width: PositiveInt = 128
    made_up: bool = True
    kept_texts: PositiveInt = 480
    keep_weight: NonNegativeFloat = 2.0
    test_items: PositiveInt = 64


_METHOD_KEYS: dict[str, Any] = {"name": (str, "numvalue"), "options": (dict, {}), "warmup_steps": (NonNegativeInt, 0)}
_METHOD_KEYS |= {name: (option.kind | None, None) for name, option in OPTIONS.items()}
_MethodKeys: Any = create_model("MethodKeys", __base__=Section, **_METHOD_KEYS)


class Method(_MethodKeys):
    """`name`, a rival's `options`, `warmup_steps`, and the options of `attach`, whose defaults hold if left out."""

    @property
    def attaches(self) -> bool:
        """Whether it makes a `NumValueForCausalLM`."""
        return self.name in ("numvalue", "places")

    @property
    def attach_options(self) -> dict[str, Any]:
        """`places` is short for `num_token: false`. It ignores most other options, as a rival does."""
        if self.name == "places":
            own = self.model_dump(include={*FOR_ALL_METHODS, "heads"} & OPTIONS.keys(), exclude_none=True)
            return {**own, "num_token": False, "gentle_start": False}
        options: dict[str, Any] = self.model_dump(include=set(OPTIONS), exclude_none=True)
        if isinstance(self.place_attention, dict):
            options["place_attention"].pop("optional", None)
        if self.places_optional and False in (self.num_token, self.given_digits):
            del options["place_attention"]
        return {"place_values": True, **options} if self.emitted_places else options

    @property
    def places_optional(self) -> bool:
        """Whether place attention may be left out: on a pretrained backbone, and on one that cannot take it."""
        return isinstance(self.place_attention, dict) and bool(self.place_attention.get("optional"))

    @property
    def rival(self) -> Rival | None:
        return build_rival(self.name, self.options) if self.name in RIVALS and not self.attaches else None

    @property
    def calculator(self) -> Calculator:
        return Calculator(**self.options)

    @property
    def has_own_weights(self) -> bool:
        """Whether it is a rival that is more than a rewrite of the text."""
        return self.rival is not None and self.rival.part is not None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.name not in (names := ["numvalue", "plain", "calculator", *RIVALS]):
            raise ValueError(f"there is no method {self.name!r}. {suggest(self.name, names)}")
        if self.attaches and (self.heads or self.place_attention or False in (self.num_token, self.given_digits)):
            check_options(self.attach_options)
        if self.name == "calculator":
            try:
                Calculator(**self.options)
            except ValidationError as error:
                problem = error.errors()[0]
                raise ValueError(f"options{''.join(f'.{key}' for key in problem['loc'])}: {problem['msg']}") from None
        elif self.rival is None and self.options:
            raise ValueError(f"options are a rival method's. Those of {self.name} stand in the section itself")
        if (self.has_own_weights or self.name == "calculator") and (self.losses or self.cross_entropy):
            raise ValueError(f"{self.name} has a loss of its own. Remove losses and cross_entropy")
        Composite(self.losses, self.cross_entropy)  # checks names and options
        for name in ("losses", "cross_entropy", "heads"):
            setattr(self, name, plain(getattr(self, name)))
        return self


class Nupa(Section):
    tasks: str | list[str] = "base"
    min_length: int = 1
    max_length: int = 7
    sig: Sig = "official"
    task_weights: dict[str, float] = {}
    hard_share: Share = 0.0

    @model_validator(mode="after")
    def _check(self) -> Self:
        stream(**self.model_dump())  # checks its options at once
        return self


class Dataset(Section):
    """Arguments of `datasets.load_dataset`."""

    path: str
    name: str | None = None
    split: str = "train"
    data_dir: str | None = None
    data_files: str | list[str] | None = None
    revision: str | None = None


class Data(Section):
    file: Files | None = None
    prompt_column: str = "prompt"
    completion_column: str = "completion"
    chat: bool = False
    nupa: Nupa = Nupa()
    length_pool: PositiveInt = 1
    dataset: Dataset | None = None
    text_column: str | None = None
    block_size: Annotated[int, Field(ge=2)] | None = None

    @property
    def columns(self) -> tuple[str, str]:
        return self.prompt_column, self.completion_column

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.file is not None and self.dataset is not None:
            raise ValueError("file and dataset each name the training data. Remove one")
        if self.text_column is not None and self.file is None and self.dataset is None:
            raise ValueError("text_column names a column of raw text. Also name a file or a dataset")
        if self.chat and (self.dataset is not None or self.text_column is not None):
            raise ValueError("chat is for prompts, but dataset and text_column are for raw text. Remove one")
        return self


class Muon(Section):
    learning_rate: PositiveFloat = 0.01
    embedding_learning_rate: PositiveFloat | None = None
    momentum: Share = 0.95
    weight_decay: NonNegativeFloat = 0.05


class Training(Section):
    """`muon`, and the arguments of `TrainingArguments`."""

    model_config = ConfigDict(extra="allow")
    muon: Muon | None = None

    @classmethod
    def known_keys(cls) -> list[str]:
        return ["muon", *_ARGUMENT_TYPES]

    @property
    def arguments(self) -> dict[str, Any]:
        assert self.model_extra is not None
        return self.model_extra

    @model_validator(mode="after")
    def _check(self) -> Self:
        for name, value in self.arguments.items():
            if name in _NOT_IN_RECIPES:
                raise ValueError(f"{name} cannot stand in a recipe: {_NOT_IN_RECIPES[name]}")
            kind: Any = _ARGUMENT_TYPES[name]
            if value is False and name.endswith("_strategy"):
                self.arguments[name] = "no"  # which YAML reads as false
            elif kind in (int, float, bool, int | None, float | None, bool | None):
                try:
                    self.arguments[name] = TypeAdapter(kind).validate_python(value)
                except ValidationError as error:
                    raise ValueError(f"{name} is {value!r}. {error.errors()[0]['msg']}") from None
            if name in _POSITIVE and self.arguments[name] <= 0:
                raise ValueError(f"{name} is {value!r}. Make it greater than 0")
        if self.muon is not None and "optim" in self.arguments:
            raise ValueError("optim and muon each choose the optimizer. Remove one (muon: null)")
        if self.arguments.get("push_to_hub") and not self.arguments.get("hub_model_id"):
            raise ValueError("push_to_hub needs hub_model_id, such as USER/NAME")
        return self


class Lora(Section):
    """Options of `lora_config`, whose defaults hold for those left out."""

    r: PositiveInt = 8
    lora_alpha: PositiveFloat | None = None
    lora_dropout: Share = 0.0
    target_modules: list[str] | str | None = None
    use_rslora: bool = False
    use_dora: bool = False


class Eval(Section):
    file: Files | None = None
    holdout: Share = 0.1
    split: Literal["test", "validation"] = "test"
    per_length: PositiveInt = 10
    periodic_items: PositiveInt = 256
    longer_lengths: list[Length] | None = None
    longer_per_length: PositiveInt | None = None

    def lengths_beyond(self, trained: int) -> list[int]:
        """Those of `longer_lengths` that are greater, or by default the next three of a fixed series."""
        if self.longer_lengths is None:
            return [length for length in (10, 15, 20, 40, 100, MAX_LENGTH) if length > trained][:3]
        return sorted({length for length in self.longer_lengths if length > trained})


class Recipe(Section):
    format_version: int = FORMAT_VERSION
    backbone: Backbone
    method: Method = Method()
    data: Data = Data()
    training: Training = Training()
    lora: Lora | None = None
    eval: Eval = Eval()

    @property
    def warmup_steps(self) -> int:
        """The first steps, which train only our parts. A plain model has none."""
        return self.method.warmup_steps if self.method.name == "numvalue" else 0

    @property
    def asks_in_chat(self) -> bool:
        """Whether a plain prompt is a user's turn. A calculator's made-up questions are, and so all its prompts."""
        return self.data.chat or (self.method.name == "calculator" and self.method.calculator.made_up)

    @model_validator(mode="after")
    def _check(self) -> Self:
        arguments, self.format_version = self.training.arguments, FORMAT_VERSION
        if self.method.name == "calculator":
            self._check_calculator()
        if self.data.dataset is not None and arguments.get("max_steps", 0) < 1:
            raise ValueError("the length of a streamed dataset is not known, so set training.max_steps to 1 or more")
        if self.data.file is None and arguments.get("max_steps", 0) < 1:
            raise ValueError("the NUPA stream has no end, so set training.max_steps to 1 or more, or name a data.file")
        if self.lora is not None and not self.backbone.pretrained:
            raise ValueError("lora adapts pretrained weights. Name them in backbone.name, or set lora: null")
        if self.lora is not None and self.method.rival:
            raise ValueError(f"an adapter cannot hold what {self.method.name} adds. Train it in full, with lora: null")
        if (self.method.attaches or self.method.has_own_weights) and arguments.get("label_smoothing_factor"):
            raise ValueError(f"training.label_smoothing_factor is for plain models, not {self.method.name}. Remove it")
        if arguments.get("label_smoothing_factor") and (self.method.losses or self.method.cross_entropy):
            raise ValueError("label_smoothing_factor cannot join method.losses or method.cross_entropy. Remove it")
        return self

    def _check_calculator(self) -> None:
        arguments = self.training.arguments
        if not self.backbone.pretrained or self.backbone.config or self.backbone.tokenizer:
            raise ValueError(
                "a calculator needs a pretrained model as it is. In backbone, give its name, and no config"
            )
        if arguments.get("max_steps", 0) < 1:
            raise ValueError("a calculator's text has no end, so set training.max_steps to 1 or more")
        if arguments.get("fsdp") or arguments.get("label_smoothing_factor") or (self.lora and self.lora.use_dora):
            raise ValueError("a calculator trains without fsdp, label_smoothing_factor and lora.use_dora. Remove them")
