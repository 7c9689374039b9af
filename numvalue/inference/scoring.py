"""Log-likelihoods from the projected pass: of completions, and of a long text in windows."""

import math
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from numvalue.baselines.table import refuse_rival
from numvalue.calculator.configuration import CalculatorConfig
from numvalue.data.commas import warn_of_examples, warn_of_series
from numvalue.data.example import Messages, paired
from numvalue.errors import NumValueError
from numvalue.inference.documents import start_token
from numvalue.inference.rows import NOT_FINITE, Row, check_limits, check_tokenizer, context_length, encode, evaluating
from numvalue.modeling.backbone.run import Select
from numvalue.modeling.configuration import NumValueConfig, drops_digits
from numvalue.modeling.numbers.layout import Layout

_FREE_PADDING = 32  # tokens, which cost less than another pass


class Likelihood(NamedTuple):
    losses: list[float]  #: of each token, in nats
    greedy: bool  #: whether each token was the likeliest at its place
    likeliest: Sequence[dict[int, float]] = ()  #: if asked for: at each place, the log-probabilities of the best tokens

    @property
    def total(self) -> float:
        return -math.fsum(self.losses) if self.losses else 0.0


def score(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    prompts: Sequence[str | Messages],
    completions: Sequence[str],
    *,
    batch_size: int = 8,
) -> list[float]:
    """The log-likelihood, in nats, of each completion after its prompt, under any causal LM.

    The prompts' numbers are given, and the completions' are emitted. Spaces at a prompt's end count as the
    completion's. No end-of-text token is scored. A prompt may be a list of messages, which the assistant's
    completion answers.
    """
    if isinstance(prompts, str) or isinstance(completions, str):
        raise NumValueError("score takes a list of prompts and a list of completions. Put a single text into a list.")
    if any(isinstance(prompt, Mapping) for prompt in prompts):
        raise NumValueError("A prompt is a text or a list of messages. Put a single conversation into a list.")
    if len(prompts) != len(completions):
        raise NumValueError(
            f"There are {len(prompts)} prompts and {len(completions)} completions. "
            "Give one prompt for each completion, and repeat it where it has several."
        )
    pairs = enumerate(zip(prompts, completions, strict=True))
    examples = [paired(*pair, origin=f"prompts[{index}]") for index, pair in pairs]
    warn_of_examples(examples)
    check_limits(examples, model.config, completions=False)
    rows = encode(examples, tokenizer, model.config, end=False)
    return [each.total for each in likelihoods(model, rows, batch_size, given=True)]


def perplexity(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    text: str,
    *,
    window: int | None = None,
    overlap: int | None = None,
    batch_size: int = 1,
) -> dict[str, float]:
    """`perplexity`, `bits_per_byte`, `log_likelihood`, `tokens` and `bytes` of a text of any length.

    Each token is scored once, and no number is given. `<num>` counts as a token, so compare models by
    `bits_per_byte`.

    Args:
        window: the most tokens in one pass. By default the model's context.
        overlap: the tokens that a window repeats from the one before, as context. By default half a window.
    """
    if not isinstance(text, str) or not (ids := tokenizer.encode(text, add_special_tokens=False, verbose=False)):
        raise NumValueError("perplexity takes one text that is not empty. Join several, or call it for each.")
    check_tokenizer(tokenizer, model.config)
    warn_of_series([("The text", text)])
    rows = list(windows(model, [start_token(tokenizer), *ids], *checked_window(model, window, overlap)))
    total = math.fsum(each.total for each in likelihoods(model, rows, batch_size, given=False))
    return text_metrics(total, len(ids), len(text.encode()))


def checked_window(model: PreTrainedModel, window: int | None, overlap: int | None) -> tuple[int, int]:
    context = context_length(model.config)
    if (window := context if window is None else window) is None:
        raise NumValueError("This model's config names no context length. Pass one, such as window=1024.")
    if not 2 <= window <= (context or window):
        raise NumValueError(f"window is {window}. Give at least 2, and no more than the model's context ({context}).")
    if not 1 <= (overlap := window // 2 if overlap is None else overlap) < window:
        raise NumValueError(f"overlap is {overlap}. Give at least 1, and less than the window ({window}).")
    return window, overlap


def text_metrics(total: float, tokens: int, size: int) -> dict[str, float]:
    """From a log-likelihood, and the counts of tokens and bytes."""
    return {
        "perplexity": math.exp(-total / tokens),
        "bits_per_byte": -total / size / math.log(2),
        "log_likelihood": total,
        "tokens": tokens,
        "bytes": size,
    }


def inside_numbers(model: PreTrainedModel, ids: list[int]) -> dict[int, range]:
    """Each place where a cut would split a number, with the places of that number's `<num>` and own tokens."""
    if not isinstance(model.config, NumValueConfig):
        return {}
    numbers = Layout.read(model, torch.tensor([ids]))
    return {cut: span for span in map(range, numbers.starts.tolist(), numbers.ends.tolist()) for cut in span[1:]}


def windows(model: PreTrainedModel, ids: list[int], size: int, overlap: int) -> Iterator[Row]:
    """Rows of at most `size` tokens whose completions are `ids[1:]`.

    They begin and end between numbers. Only a number that fits no window is split.
    """
    inside = inside_numbers(model, ids)

    def back(cut: int) -> int:
        return inside[cut].start if cut in inside else cut

    done = 1
    while done < len(ids):
        wanted = max(done - overlap, 0)
        whole = ((start, back(start + size)) for start in (back(wanted), back(done - 1)))
        start, end = next((cuts for cuts in whole if cuts[1] > done), (wanted, wanted + size))
        yield Row(ids[start:done], ids[done:end])
        done = end


def likelihoods(
    model: PreTrainedModel, rows: Sequence[Row], batch_size: int, *, given: bool, top: int | None = None
) -> list[Likelihood]:
    """Of each row's completion. With `given`, the numbers that lie wholly in its prompt are given.

    `top` asks for so many of the likeliest tokens at each place, the best first.
    """
    refuse_rival(model.config, "give log-likelihoods")
    if batch_size < 1:
        raise NumValueError(f"batch_size is {batch_size}. Make it at least 1.")
    results = [Likelihood([], True)] * len(rows)
    with evaluating(model):
        for batch in _batches(rows, batch_size):
            for at, scores in zip(batch, completion_logits(model, [rows[at] for at in batch], given)[0], strict=True):
                targets = torch.tensor(rows[at].completion, device=scores.device)
                logs = scores.log_softmax(1)
                losses, likeliest = -logs.gather(1, targets[:, None])[:, 0], []
                if top is not None:
                    values, tokens = (each.tolist() for each in logs.topk(min(top, logs.shape[1])))
                    likeliest = [dict(zip(*each, strict=True)) for each in zip(tokens, values, strict=True)]
                results[at] = Likelihood(losses.tolist(), torch.equal(scores.argmax(1), targets), likeliest)
                if math.isnan(results[at].total):
                    raise NumValueError(NOT_FINITE)
    return results


def _batches(rows: Sequence[Row], size: int) -> list[list[int]]:
    """Indices of the rows with a completion, the longest first. A much shorter row starts a new batch."""
    lengths = {at: len(row.prompt) + len(row.completion) for at, row in enumerate(rows) if row.completion}
    batches: list[list[int]] = []
    for at in sorted(lengths, key=lambda at: -lengths[at]):
        if not batches or len(batches[-1]) == size or lengths[batches[-1][0]] > lengths[at] * 9 / 8 + _FREE_PADDING:
            batches.append([])
        batches[-1].append(at)
    return batches


@torch.no_grad()
def completion_logits(
    model: PreTrainedModel, rows: Sequence[Row], given: bool, **options: Any
) -> tuple[Iterator[Tensor], Any]:
    """For each row, the float32 logits (L, V) of its completion; and the output for the right-padded batch."""
    tokens = [torch.tensor(row.prompt + row.completion, device=model.device) for row in rows]
    ids = pad_sequence(tokens, batch_first=True)
    mask = pad_sequence([torch.ones_like(each) for each in tokens], batch_first=True)
    starts = ids.new_tensor([len(row.prompt) for row in rows])
    scored = (torch.arange(ids.shape[1], device=ids.device) >= starts[:, None]) & mask.bool()
    places = scored[:, 1:].nonzero(as_tuple=True)

    def select(states: Tensor) -> Tensor:
        return states[tuple(each.to(states.device) for each in places)][None]

    # No real token sees the padding on its right, and masking it would cost the fast causal kernel.
    attended = mask if drops_digits(model.config) else torch.ones_like(mask)
    inputs = {"input_ids": ids, "attention_mask": attended, "use_cache": False, **options}
    if isinstance(model.config, NumValueConfig):
        readable = mask if model.config.num_token else mask * ~scored  # no <num> parts the two texts
        given_mask = Layout.read(model, ids, mask, readable=readable).ending_by(starts * given)
        output = model(**inputs, readable=readable, given_mask=given_mask, select=select)
    elif isinstance(model.config, CalculatorConfig):
        output = model(**inputs, select=select)
    else:
        output = _with_selected(model, select, inputs)
    logits = select(output.logits) if output.logits.shape[:2] == ids.shape else output.logits
    return (own.float() for own in logits[0].split([len(row.completion) for row in rows])), output


def _with_selected(model: PreTrainedModel, select: Select, inputs: dict[str, Any]) -> Any:
    """A plain model's output. If it calls its output layer in the usual way, only the selected states get logits."""
    thread = threading.get_ident()

    def hook(layer: Any, args: tuple[Tensor, ...]) -> tuple[Tensor, ...] | None:
        usual = threading.get_ident() == thread and args and args[0].shape[:-1] == inputs["input_ids"].shape
        return (select(args[0]), *args[1:]) if usual else None

    head = model.get_output_embeddings()
    with nullcontext() if head is None else head.register_forward_pre_hook(hook):
        return model(**inputs)
