"""`NumValueForCausalLM`: a causal LM that knows what its numbers are worth (arXiv:2601.09706).

The tokenizer puts a `<num>` token before each number, and the number's own tokens stay. One of two vectors replaces
the embedding of that `<num>`:

- f(x), which an encoder computes from the value x. It is for a *given* number: one that the caller marks as part of
  the prompt, by `labels`, by `given_mask` or in `generate()`. `layout.py` has the rule.
- proj(h), which the projection computes from the hidden state h just before `<num>`. It is for every other number,
  which is *emitted*: the model is taken to write it, so f(x) would show it the answer.

h exists only after a pass, so with an emitted number `forward` runs the backbone twice. Pass one has f(x) at every
number, and its cross-entropy is L_emb. Pass two has proj(h) at the emitted ones, and gives L_proj and the returned
logits. L_rec is the cosine distance of proj(h) from a detached f(x), over the labelled numbers. Training minimises the
weighted sum of these three, of the terms of any other heads, and of any digit losses (`numvalue.losses`).

So an emitted value reaches no returned logit before its number has ended. After that it does, through the next
number's h. Decoding never computes f(x) of an emitted number, so from the second one on it can differ from `forward`.

With `projection=False`, one learned vector takes the place of proj(h), and pass one already has it. Pass two is then
needed only for logits, and only where pass one was fed an emitted number's true length.

With `given_digits=False` the backbone gets a given number's `<num>` alone: see `shortening.py`.

`place_attention` changes positions and attention: see `place_attention.py`. It needs each number's length, as
`emitted_places` does.

`place_values` adds to each digit of a given number a learned vector for its place: units, tens and so on.
`emitted_places` does so for emitted digits too, counting down from the number's length. That is the true one in pass
one, and in pass two the projection's prediction, whose loss is `length`. With `num_token=False` there are only the
given digits' places: no `<num>`, f(x) or heads, and one pass, whose cross-entropy is L_proj.
"""

from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from functools import cached_property, partial
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from numvalue.devices import keep_loaded
from numvalue.errors import NumValueError
from numvalue.losses.composite import Composite
from numvalue.losses.targets import IGNORE, Targets
from numvalue.losses.vocabulary import Vocabulary
from numvalue.modeling import bias, guards, mixture, packing, quantiles  # noqa: F401 (two register themselves)
from numvalue.modeling.backbone import Pass, keeping, router_loss, run_backbone
from numvalue.modeling.card import CardMixin
from numvalue.modeling.compat import CACHE, around_backbone, eager
from numvalue.modeling.configuration import NumValueConfig
from numvalue.modeling.embedding import Encoded, PlaceEmbedding, ValueEmbedding
from numvalue.modeling.feed import build_feed
from numvalue.modeling.generation import NumValueGenerationMixin, recall, remember
from numvalue.modeling.heads import Projected, Projection, RegisteredHead
from numvalue.modeling.layout import Layout
from numvalue.modeling.marks import Reader
from numvalue.modeling.outputs import NumberStates, NumValueOutput
from numvalue.modeling.place_attention import PlaceAttention
from numvalue.modeling.prefix import Passes, SecondPass
from numvalue.modeling.values import NumberDigits, past_limits, spelled_texts
from numvalue.modeling.wrapper import Wrapper
from numvalue.numerals import find_numbers, parse_numeral

Terms = dict[str, Tensor]  # the parts of the loss by name, each a sum that is divided by the count of labels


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
        **kwargs: Any,
    ) -> Any:
        """Logits where given numbers have f(x) and emitted ones proj(h), and with `labels` the loss.

        Args:
            input_ids, attention_mask, position_ids: (B, T), as for the backbone. Where the positions start again, a new
                document begins, which sees nothing of the one before. Its first token is not predicted.
            labels: (B, T), unshifted. A number with a label on any of its tokens, `<num>` included, is emitted.
            given_mask: (B, T) bool. Only a number whose first token it marks can be given. By default it marks all
                if there are `labels`, and none if there are not: a bare call treats even a prompt as emitted.
            digit_weights: (B, T), for each label, its weight in the digit losses. 0 takes it out of them.
            loss_only: return no logits, and compute none at a position that predicts no label.
            output_number_states: also return f(x) and proj(h) at each `<num>`.

        Returns:
            A `NumValueOutput`. Its `loss` is the weighted sum of `loss_terms` in training mode, and
            `loss_terms["proj"]` in eval mode. In training mode without `labels`, the logits refuse `backward()`.
        """
        cache, step = past_key_values if cache is None else cache, kwargs.pop("decoding_step", None)
        readable, select = kwargs.pop("readable", None), kwargs.pop("select", None)  # like the step, only we pass these
        use_cache = False if use_cache is None and cache is None and labels is not None else use_cache
        inputs, firsts = {**kwargs, CACHE: cache, "use_cache": use_cache}, None
        guards.prepare_adapter(self, labels)
        if input_ids is None or kwargs.get("inputs_embeds") is not None:
            raise NumValueError("A numvalue model reads values from token ids. Pass input_ids, not inputs_embeds.")
        if step is None:  # generate() brings a step, and has checked its inputs
            guards.check_text(input_ids, attention_mask, kwargs, labels=labels, given_mask=given_mask)
            guards.check_loss(labels, logits_to_keep, num_items_in_batch, loss_only or digit_weights is not None)
            if packed := packing.read(self, input_ids, attention_mask, position_ids, inputs):
                firsts, position_ids, inputs = packed
            if state := recall(cache, wants_whole_text=labels is not None or output_number_states):  # a filled one
                step = self.advance(state, input_ids, attention_mask, given_mask)
        if step is not None:  # decoding takes one pass: h is known from the step before
            return step.run(self.backbone, attention_mask, position_ids, logits_to_keep, inputs).as_asked(return_dict)

        # Read where the numbers are and which are given, and compute f(x) for each.
        layout = Layout.read(self, input_ids, attention_mask, position_ids, labels, given_mask, readable, firsts)
        encoded = self.num_encoder(layout.values, layout.rows, layout.allow_fallback, layout.given)
        targets = None if labels is None else self._targets(labels, layout, digit_weights, num_items_in_batch)
        passes = Passes(self.backbone, layout, targets, loss_only, select or keeping(logits_to_keep), inputs)

        # Pass one has f(x) at every number. If one is emitted, these logits have seen it, and serve only L_emb.
        constant = None if self.config.projection else self._constant(layout)
        feed = build_feed(self, layout, encoded, stand_in=constant, short=passes.shortening(self._takes_cache))
        first = last = run_backbone(self.backbone, passes.first(feed))
        terms = self._first_terms(first, targets, passes.needs_second and self.config.projection)

        # Each head reads h, the state before a <num>. h has seen the values of the earlier numbers only.
        predictions, head_terms = self._run_heads(first.states, feed.marks, layout, encoded, targets)

        # Pass two has proj(h) in place of f(x) at the emitted numbers. With none emitted, pass one stands for it.
        if passes.needs_second:
            feed = build_feed(self, layout, encoded, stand_in=predictions["projection"], short=feed.short)
            last = run_backbone(self.backbone, passes.second(feed, first))
        self.last_second_pass = passes.report

        # Return the last pass's logits, and with labels the sum of the terms.
        output = passes.output(last) | _about_numbers(layout, encoded, predictions, output_number_states)
        remember(output.get(CACHE), feed, last.states, guessed=labels is None and given_mask is None and layout.emits)
        if targets is not None:
            terms = self._last_terms(last, targets, passes.loss_only, terms | head_terms)
            output |= {"loss": self._loss(terms, targets), "loss_terms": terms}
        elif self.training and layout.values and output["logits"].requires_grad:
            output["logits"].register_hook(guards.refuse_backward)
        return NumValueOutput.of(output).as_asked(return_dict)

    @eager
    def _targets(self, labels: Tensor, layout: Layout, weights: Tensor | None, total: Any) -> Targets:
        """Digits that follow no `<num>`, as in a name or a label, are no number, and get no digit loss."""
        on_host, firsts = layout.host.labels, layout.host.firsts
        if on_host is not None and firsts is not None:
            on_host = np.where(firsts, IGNORE, on_host)
        targets = Targets(labels, shift=True, weights=weights, total=total, on_host=on_host)
        if self.config.num_token and self.objective.choices:
            targets.narrow(layout.host.in_numbers)
        return targets

    @eager
    def _constant(self, layout: Layout) -> Projected | None:
        """With `projection=False`, an emitted `<num>` needs no h: it has one learned vector, and its true length."""
        if not self.config.num_token:
            return None
        untrained = layout.host.labelled.any() and not layout.host.given.any()
        if self.training and untrained and self.config.encoder != "constant":
            guards.warn_untrained_encoder()
        return Projected(self.num_projection(torch.zeros(1, self.config.state_size)).vectors)

    @eager
    def _first_terms(self, first: Pass, targets: Targets | None, before_second: bool) -> Terms:
        """L_emb, unless it is the same as L_proj, and a mixture of experts' own loss."""
        terms = {}
        if targets is not None and before_second:
            objective = self.bound_objective()
            batch = objective.read(first.output["logits"], targets, cross_entropy=True, selected=True)  # at labels
            terms["emb"] = objective.cross_entropy(batch)
        if targets is not None and (router := router_loss(self.backbone, first.output, targets)) is not None:
            terms["router"] = router
        return terms

    @eager
    def _run_heads(
        self, states: Tensor, marks: Tensor | None, layout: Layout, encoded: Encoded, targets: Targets | None
    ) -> tuple[dict[str, Any], Terms]:
        """Each head's prediction, by name. With labels also their terms, among which is the projection's L_rec."""
        if not self.config.num_token:
            return {}, {}
        predictions, terms, before = {}, {}, layout.before_each(states)
        for name in ["projection", *sorted(self.config.heads)]:
            head = getattr(self, f"num_{name}")
            predictions[name] = head(before, layout.before_each(marks)) if name == "projection" else head(before)
            if targets is not None:
                sums = head.losses(predictions[name], layout, encoded)
                terms.update({term: targets.share(total) for term, total in sums.items()})
        return predictions, terms

    @eager
    def _last_terms(self, last: Pass, targets: Targets, loss_only: bool, earlier: Terms) -> Terms:
        """L_proj and the digit losses, from the last pass, with the `earlier` terms. In one pass L_emb is L_proj."""
        objective = self.bound_objective()
        batch = objective.read(last.output["logits"], targets, cross_entropy=True, selected=loss_only)
        proj = objective.cross_entropy(batch)
        own = {"emb": proj, "proj": proj, "rec": earlier["rec"]} if "rec" in earlier else {"proj": proj}
        return own | objective.added(batch) | earlier

    @eager
    def _loss(self, terms: Terms, targets: Targets) -> Tensor:
        """In eval mode L_proj alone: the cross-entropy of the returned logits, which no answer has leaked into."""
        if not self.training:
            loss = terms["proj"].clone()
            if loss.requires_grad and len(terms) > 1:
                loss.register_hook(guards.warn_backward)
            return loss
        weights = {"emb": self.config.emb_weight, "proj": self.config.proj_weight, "rec": self.config.rec_weight}
        weights |= {"router": 1, "length": 1}
        weights |= {name: getattr(self, f"num_{name}").loss_weight for name in self.config.heads}
        digit_losses = self.objective.weigh(terms, terms["proj"], targets)
        return sum((weight * terms[name] for name, weight in weights.items() if name in terms), digit_losses)

    def bound_objective(self) -> Composite:
        """`objective` learns the tokens from `spellings`, which a checkpoint fills only after the model is built."""
        if self.objective.vocabulary is None:
            self.objective.bind(Vocabulary(spelled_texts(self.spellings)))
        return self.objective

    @cached_property
    def reader(self) -> Reader:
        """What marks the tokens for place attention. Like `objective`, it must wait for `spellings`."""
        return Reader(self.spellings)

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
def _about_numbers(layout: Layout, encoded: Encoded, predictions: dict[str, Any], states: bool) -> dict[str, Any]:
    """The fields that `NumValueOutput` adds for the numbers."""
    about: dict[str, Any] = {"head_predictions": {name: predictions[name] for name in layout.config.heads} or None}
    if encoded.fallback_count:
        about["fallback_count"] = layout.ids.new_tensor(encoded.fallback_count)
    if states:
        vectors = (encoded.vectors, predictions["projection"].vectors.to(encoded.vectors)) if predictions else ()
        about["number_states"] = NumberStates(torch.stack([layout.rows, layout.starts], 1), layout.given, *vectors)
    return about
