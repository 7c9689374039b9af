"""`NumValueForCausalLM`: a causal LM that knows what its numbers are worth (arXiv:2601.09706).

The tokenizer puts a `<num>` token before each number, and the number's own tokens stay. One of two vectors replaces
the embedding of that `<num>`:

- f(x), which an encoder computes from the value x. It is for a *given* number: one in the prompt of `generate()`, one
  that `labels` leave out (-100), or one that `given_mask` marks. `layout.py` has the rule.
- proj(h), which the projection computes from the hidden state h just before `<num>`. It is for every other number,
  which is *emitted*: the model is taken to write it, so f(x) would show it the answer. In a bare call all are emitted.

h exists only after a pass, so `forward` may run the backbone twice. A step of decoding never does, and for a whole text
`needs_second_pass` decides. Pass one has f(x) at every number, and its cross-entropy is L_emb. Pass two has proj(h) at
the emitted ones, and gives L_proj and the returned logits. L_rec is the cosine distance of proj(h) from a detached
f(x). Training minimises the weighted sum of these three, of any heads' terms and of any digit losses (`loss_terms.py`).

So an emitted value reaches no returned logit before its number has ended. After that it does, through the next
number's h. Decoding never computes f(x) of an emitted number, so from the second one on it can differ from `forward`.

The options that change this picture:

- `projection=False`: the projection gives one learned vector in the place of proj(h), so pass one can have that.
- `place_attention`, or the older `emitted_places`: either tells each digit its place (units, tens, ...), and so needs a
  number's length before its digits. `config.predicts_lengths` is then true. Pass one has the true lengths, and pass two
  has lengths predicted from h. With `projection=False` too, except that training with labels then stops after pass one.
- `num_token=False`: there is no `<num>`, f(x) or head, but only a vector for the place of each given digit.
- `given_digits=False`: the backbone gets a given number's `<num>` alone.
"""

from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from numvalue.devices import keep_loaded
from numvalue.errors import NumValueError
from numvalue.losses.composite import Composite
from numvalue.losses.vocabulary import Vocabulary
from numvalue.modeling import guards, loss_terms
from numvalue.modeling.backbone import packing
from numvalue.modeling.backbone.dropped_digits import DroppedDigits
from numvalue.modeling.backbone.inputs import History
from numvalue.modeling.backbone.run import Request, Select, asks_for_cache, keeping, no_logits, run_backbone
from numvalue.modeling.backbone.shared_prefix import SecondPass, SecondPassPlan
from numvalue.modeling.build_inputs import build_inputs, project
from numvalue.modeling.card import CardMixin
from numvalue.modeling.configuration import NumValueConfig
from numvalue.modeling.generation import NumValueGenerationMixin, Step, load_decoding_state, save_decoding_state
from numvalue.modeling.numbers.digits import NumberDigits, past_limits, spelled_texts
from numvalue.modeling.numbers.layout import Layout
from numvalue.modeling.outputs import NumberStates, NumValueOutput
from numvalue.modeling.parts import mixture, quantiles  # noqa: F401 (they register themselves)
from numvalue.modeling.parts.embedding import Encoded, PlaceEmbedding, ValueEmbedding
from numvalue.modeling.parts.heads import RegisteredHead
from numvalue.modeling.parts.projection import Projected, Projection
from numvalue.modeling.place_attention import bias
from numvalue.modeling.place_attention.attention import PlaceAttention
from numvalue.modeling.workarounds import CACHE, around_backbone, eager
from numvalue.modeling.wrapper import Wrapper
from numvalue.numerals import find_numbers, parse_numeral


@eager  # which keeps torch.compile out of it
def needs_second_pass(config: NumValueConfig, layout: Layout, withholds_logits: bool) -> bool:
    """Whether to run again, so that the returned logits show neither an emitted number's value nor its true length."""
    if not config.num_token or not (config.projection or config.predicts_lengths):
        return False  # pass one has seen neither
    if withholds_logits:
        return False  # `forward` returns only the loss of pass one
    # Any process group counts, in case it is FSDP's: there each pass gathers weights, so all must make as many.
    return layout.any_emitted or torch.distributed.is_initialized()


class NumValueForCausalLM(CardMixin, Wrapper, NumValueGenerationMixin):
    """A backbone, an encoder f(x), and heads, of which proj(h) is one. Make one with `attach` or `from_pretrained`."""

    config: NumValueConfig
    config_class = NumValueConfig
    accepts_loss_kwargs = guards.TrainerCheck()
    _no_split_modules = ("ValueEmbedding", "PlaceEmbedding", "Projection", "PlaceAttention", "RegisteredHead")
    num_encoder: ValueEmbedding | PlaceEmbedding
    num_projection: Projection
    objective: Composite  #: the cross-entropy and the digit losses
    spellings: Tensor  #: each token's text, by which the model reads digits from ids
    #: How the last `forward` over a whole text made its second pass.
    last_second_pass: SecondPass | None = None

    def __init__(self, config: NumValueConfig, backbone: PreTrainedModel | None = None) -> None:
        super().__init__(config, backbone)
        # Our parts are at least float32: in 16 bits, an optimizer's small steps would be rounded away.
        first, last = self.get_input_embeddings().weight, self.get_output_embeddings().weight
        # A registered class may hold tensors that are no buffers, and from_pretrained would leave those without values.
        with torch.device("cpu") if torch.get_default_device().type == "meta" else nullcontext():
            for name, make in _makers(config).items():
                own = name in ("num_encoder", "num_projection", "num_attention")
                dtype = torch.promote_types(first.dtype, torch.float32) if own else None
                self.add_module(name, make(config).to(first.device if name == "num_encoder" else last.device, dtype))
        self.register_buffer("spellings", torch.zeros(config.spelling_shape, dtype=torch.uint8, device=first.device))
        if config.place_attention:
            bias.connect(self.backbone)
        self._keep_in_fp32_modules = list(self.parts())  # which also keeps a quantiser off them
        self._keep_in_fp32_modules_strict = list(self.parts())
        self.post_init()

    @classmethod
    def from_pretrained(cls, *args: Any, **kwargs: Any) -> Any:
        """A `device_map` may offload the backbone. Our parts are small, and stay on their device."""
        loaded = super().from_pretrained(*args, **kwargs)
        model = loaded[0] if isinstance(loaded, tuple) else loaded
        for part in (*model.parts().values(), model.objective):
            keep_loaded(part)
        return loaded

    @around_backbone
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        *,
        labels: Tensor | None = None,
        given_mask: Tensor | None = None,
        digit_weights: Tensor | None = None,
        loss_only: bool = False,
        output_number_states: bool = False,
        cache: Any = None,
        past_key_values: Any = None,
        use_cache: bool | None = None,
        logits_to_keep: int | Tensor = 0,
        num_items_in_batch: Tensor | int | None = None,
        return_dict: bool | None = None,
        readable: Tensor | None = None,
        select: Select | None = None,
        decoding_step: Step | None = None,
        **kwargs: Any,
    ) -> Any:
        """Logits where given numbers have f(x) and emitted ones proj(h), and with `labels` the loss.

        Args:
            input_ids, attention_mask, position_ids: (B, T), as for the backbone. Where the positions start again, a new
                document begins, which sees nothing of the one before. Its first token is not predicted.
            labels: (B, T), unshifted. A number with a label on any of its tokens, `<num>` included, is emitted.
            given_mask: (B, T) bool. Only a number whose first token it marks can be given. By default it marks all
                if there are `labels`, and none if there are not. A bare call so treats a prompt as emitted, and warns.
            digit_weights: (B, T), for each label, its weight in the digit losses. 0 takes it out of them.
            loss_only: return no logits, and compute none at a position that predicts no label.
            output_number_states: also return f(x) and proj(h) at each `<num>`.
            readable, select, decoding_step: for numvalue's own use. The tokens (B, T) in which numbers are looked for;
                a function that picks the states that get logits; and the step that `generate()` has prepared.

        Returns:
            A `NumValueOutput`. Its `loss` is the weighted sum of `loss_terms` in training mode, and
            `loss_terms["proj"]` in eval mode. In training mode without `labels`, the logits refuse `backward()`. With
            `labels`, a model with `predicts_lengths` and `projection=False` trains in one pass, and returns no logits.
        """
        config, backbone, step = self.config, self.backbone, decoding_step
        cache = past_key_values if cache is None else cache
        use_cache = False if use_cache is None and cache is None and labels is not None else use_cache
        arguments, document_starts = {**kwargs, CACHE: cache, "use_cache": use_cache}, None
        guards.prepare_adapter(self, labels)
        if input_ids is None or kwargs.get("inputs_embeds") is not None:
            raise NumValueError("A numvalue model reads values from token ids. Pass input_ids, not inputs_embeds.")
        if step is None:  # generate() has checked its inputs
            guards.check_text(input_ids, attention_mask, kwargs, labels=labels, given_mask=given_mask)
            guards.check_loss(labels, logits_to_keep, num_items_in_batch, loss_only or digit_weights is not None)
            if packed := packing.read(self, input_ids, attention_mask, position_ids, arguments):
                document_starts, position_ids, arguments = packed
            if state := load_decoding_state(cache, wants_whole_text=labels is not None or output_number_states):
                step = self.advance(state, input_ids, attention_mask, given_mask)
        if step is not None:  # in generate(), or after a filled cache: one pass, since the step before has left h
            return step.run(backbone, attention_mask, position_ids, logits_to_keep, arguments).as_asked(return_dict)

        # Read where the numbers are and which are given, and compute f(x) for each.
        text = input_ids, attention_mask, position_ids
        layout = Layout.read(self, *text, labels, given_mask, readable, document_starts)
        if unmarked := labels is None and given_mask is None and layout.any_emitted:
            guards.warn_of_bare_call(layout.values)
        encoded = self.num_encoder(layout.values, layout.rows, layout.allow_fallback, layout.given)
        trains = backbone.training and labels is not None
        withholds_logits = trains and config.predicts_lengths and not config.projection  # they would show true lengths
        loss_only = loss_only or withholds_logits
        two_passes = needs_second_pass(config, layout, withholds_logits)

        # With only a loss to return, logits are built at the labels alone.
        targets, needed, select = None, None, select or keeping(logits_to_keep)
        if labels is not None:
            targets = loss_terms.targets_of(self, labels, layout, digit_weights, num_items_in_batch)
            needed, select = (targets.counted, targets.select) if loss_only else (None, select)
        inputs = build_inputs(self, layout, encoded, self._constant(layout), self._dropped(layout, needed, arguments))
        request = Request(inputs, select, arguments)

        # Pass one. If another follows, it needs logits only for L_emb, and keeps a cache that makes the other cheaper.
        with_l_emb = two_passes and config.projection
        if two_passes:
            plan = SecondPassPlan(backbone, layout, request, needed)
            request = plan.first_request(targets.select if with_l_emb and targets is not None else no_logits)
        first = last = run_backbone(backbone, request)
        terms = {} if targets is None else loss_terms.of_first_pass(self, first, targets, emb=with_l_emb)

        # The projection and the heads read h, which has seen the values of the earlier numbers only.
        predicted = self._run_heads(layout, first.states, inputs.history)
        if targets is not None:
            terms |= loss_terms.of_heads(self, predicted, layout, encoded, targets)

        # Pass two has proj(h) and the predicted length at each emitted number.
        if two_passes:
            inputs = build_inputs(self, layout, encoded, predicted["projection"], inputs.dropped)
            last = run_backbone(backbone, plan.second_request(inputs, first))
        self.last_second_pass = report = plan.report if two_passes else _no_second_pass(layout)

        # A cache that only served pass two is not returned, and none that has seen true lengths.
        bare = withholds_logits or report.kind == "shared_prefix"
        output = {"logits": last.output["logits"]} if bare else {**last.output}
        output |= _about_numbers(layout, encoded, predicted, output_number_states)
        save_decoding_state(output.get(CACHE), inputs, last.states, unmarked)  # generate() refuses an unmarked cache
        if targets is not None:
            terms = loss_terms.of_last_pass(self, last, targets, terms, selected=loss_only)
            output |= {"loss": loss_terms.total(self, terms, targets), "loss_terms": terms}
        elif self.training and layout.values and output["logits"].requires_grad:
            output["logits"].register_hook(guards.refuse_backward)
        return NumValueOutput.of(output | {"logits": None} if loss_only else output).as_asked(return_dict)

    @eager
    def _constant(self, layout: Layout) -> Projected | None:
        """With `projection=False`, what an emitted `<num>` has in pass one: the learned vector, and its true length."""
        if self.config.projection or not self.config.num_token:
            return None
        untrained = layout.host.labelled.any() and not layout.host.given.any()
        if self.training and untrained and self.config.encoder != "constant":
            guards.warn_untrained_encoder()
        return Projected(self.num_projection(torch.zeros(1, self.config.state_size)).vectors)

    @eager
    def _dropped(self, layout: Layout, needed: np.ndarray | None, arguments: dict[str, Any]) -> DroppedDigits | None:
        """With `given_digits=False`. What follows a row's last `needed` position is then not run either."""
        caches = asks_for_cache(arguments)
        until = None if needed is None or caches else (needed * np.arange(needed.shape[1])).max(1)
        dropped: DroppedDigits | None = DroppedDigits.given(layout, cached=caches and self._takes_cache, until=until)
        return dropped

    @eager
    def _run_heads(self, layout: Layout, states: Tensor, history: History) -> dict[str, Any]:
        """What the projection and each head predict for each number, by name."""
        if not self.config.num_token:
            return {}
        heads = {name: getattr(self, f"num_{name}") for name in sorted(self.config.heads)}
        projected = project(self, layout, states, history)
        return {"projection": projected} | {name: head(layout.before_each(states)) for name, head in heads.items()}

    def bound_objective(self) -> Composite:
        """`objective` learns the tokens from `spellings`, which a checkpoint fills only after the model is built."""
        if self.objective.vocabulary is None:
            self.objective.bind(Vocabulary(spelled_texts(self.spellings)))
        return self.objective

    def parts(self) -> dict[str, nn.Module]:
        """The encoder and the heads, by attribute: what an adapter must train in full, and keep in float32."""
        return {name: getattr(self, name) for name in _makers(self.config) if name != "objective"}

    def embed_numbers(self, numbers: Sequence[str]) -> Tensor:
        """f(x) for numbers written as text, such as `["12.5", "-3e8"]`: shape (N, E)."""
        if not self.config.num_token:
            raise NumValueError("With num_token=False a model has no f(x). Attach without that option to get one.")
        if isinstance(numbers, str) or not all(isinstance(text, str) for text in numbers):
            raise NumValueError("embed_numbers takes a list of strings, such as ['12.5']: a float is not exact.")
        return self.num_encoder([parse_numeral(text) for text in numbers]).vectors

    @torch.no_grad()
    def fit_numbers(self, texts: Iterable[str], *, answers: Iterable[str] | None = None) -> None:
        """Before training, show the encoder the numbers of the prompts' `texts`, and the heads those of `answers`.

        Only a part that has a `fit` method takes notice: of ours, the quantile encoder and the mixture head.
        """
        for name, shown in (("encoder", texts), *((head, answers) for head in self.config.heads)):
            fit = getattr(getattr(getattr(self, f"num_{name}"), "network", None), "fit", None)
            if fit is not None and shown is not None:
                fit(_numbers_of(shown, self.config, self.spellings.device))

    def resize_token_embeddings(self, *args: Any, **kwargs: Any) -> Any:
        """Resize the backbone's vocabulary. Tokens added after `attach` are never read as part of a number."""
        return self.backbone.resize_token_embeddings(*args, **kwargs)

    @torch.no_grad()
    def initialize_weights(self) -> None:
        """Fill what `from_pretrained` did not find in the checkpoint, such as non-persistent buffers."""
        super().initialize_weights()
        for part, make in _makers(self.config).items():
            tensors = _tensors(getattr(self, part))
            unset = [name for name, each in tensors.items() if not hasattr(each, "_is_hf_initialized")]
            fresh = _tensors(make(self.config)) if unset else {}
            for name in unset:
                tensors[name].copy_(fresh[name])
        if not hasattr(self.spellings, "_is_hf_initialized"):
            self.spellings.zero_()


def _makers(config: NumValueConfig) -> dict[str, Callable[[NumValueConfig], nn.Module]]:
    """What builds each of our modules. A stored optimizer depends on their order, and peft refuses a `ModuleDict`."""
    if not config.num_token:
        return {"num_encoder": PlaceEmbedding, "objective": _objective}
    heads = {f"num_{name}": partial(RegisteredHead, name=name) for name in sorted(config.heads)}
    attention = {"num_attention": PlaceAttention} if config.place_attention else {}
    return {"num_encoder": ValueEmbedding, "num_projection": Projection, "objective": _objective, **attention, **heads}


def _numbers_of(texts: Iterable[str], config: NumValueConfig, device: torch.device) -> NumberDigits:
    """Those within the limits."""
    listed = [None] if isinstance(texts, str) or hasattr(texts, "columns") else list(texts)
    if not all(isinstance(text, str) for text in listed):
        raise NumValueError("fit_numbers takes a list of strings, such as ['weight 12.5', 'weight 7'].")
    found = (find_numbers(str(text), grammar_version=config.grammar_version) for text in listed)
    values = [parse_numeral(number.text) for number in chain.from_iterable(found)]
    problems = past_limits(values, config)
    return NumberDigits.of([value for value in values if not problems[value]], device)


def _objective(config: NumValueConfig) -> Composite:
    objective = Composite(config.losses, config.cross_entropy, stored=True)
    objective.allocate(config.spelling_shape[0])
    return objective


def _tensors(module: nn.Module) -> dict[str, Tensor]:
    return dict(chain(module.named_parameters(), module.named_buffers()))


@eager
def _no_second_pass(layout: Layout) -> SecondPass:
    lacking = "there is no projection" if layout.config.num_token else "there is no <num>"
    return SecondPass("none", 0, lacking if layout.any_emitted else "no number is emitted")


@eager
def _about_numbers(layout: Layout, encoded: Encoded, predicted: dict[str, Any], states: bool) -> dict[str, Any]:
    """The fields that `NumValueOutput` adds for the numbers."""
    about: dict[str, Any] = {"head_predictions": {name: predicted[name] for name in layout.config.heads} or None}
    if encoded.fallback_count:
        about["fallback_count"] = layout.ids.new_tensor(encoded.fallback_count)
    if states:
        vectors = (encoded.vectors, predicted["projection"].vectors.to(encoded.vectors)) if predicted else ()
        about["number_states"] = NumberStates(torch.stack([layout.rows, layout.starts], 1), layout.given, *vectors)
    return about
