"""`gpu.py libraries`: what torch and transformers do otherwise on CUDA. Each check says whether it passes, or None."""

import tempfile
import warnings

import numpy as np
import torch
from timing import row, table
from transformers.utils import is_flash_attn_2_available
from workloads import fresh_llama, sums, training_batch

import numvalue
from numvalue.modeling.workarounds import CACHE


def gru_weights_stay_in_place(model, batch):
    """FSDP gathers into the same memory at each step, so cuDNN must not move the weights."""
    gru = model.num_encoder.network.whole
    for weight in gru.parameters():
        weight.data = weight.data.clone()
    places = [weight.data_ptr() for weight in gru.parameters()]
    gru.flatten_parameters()
    model(**batch)
    return places == [weight.data_ptr() for weight in gru.parameters()]


def gru_avoids_float16_under_bf16_autocast(model, batch):
    seen = []
    with (
        model.num_encoder.network.whole.register_forward_hook(lambda _, args, states: seen.append(states.dtype)),
        torch.autocast(model.device.type, torch.bfloat16),
    ):
        model(**batch)
    return bool(seen) and torch.float16 not in seen


def gru_has_a_backward_in_eval_mode(model, batch):
    weight = model.num_encoder.network.whole.weight_hh_l0
    return bool(torch.autograd.grad(model.eval()(**batch).logits.square().sum(), weight)[0].any())


def a_training_forward_waits_at_most_4_times(model, batch):
    if model.device.type != "cuda":
        return None
    model.train()(**batch)
    torch.cuda.set_sync_debug_mode("warn")
    with warnings.catch_warnings(record=True, action="always") as waits:
        model(**batch)
    torch.cuda.set_sync_debug_mode("default")
    return sum("synchroniz" in str(each.message) for each in waits) <= 4


def a_cache_goes_on_after_the_end_token(model, batch):
    """On CUDA a static cache is compiled, and `generate()` may then run one step past the end."""
    ids, options = batch["input_ids"][:1, :12], {"return_dict_in_generate": True, "pad_token_id": 0}
    end = int(model.eval().generate(ids, max_new_tokens=4, eos_token_id=None, **options).sequences[0, -1])
    first = model.generate(ids, max_new_tokens=40, eos_token_id=end, cache_implementation="static", **options)
    more = torch.cat([first.sequences, ids[:, :1]], 1)
    return model.generate(more, max_new_tokens=1, **options, **{CACHE: first[CACHE]}).sequences.shape[1] > more.shape[1]


def a_recipe_trains_with_flash_attention(model, batch):
    if not is_flash_attn_2_available():
        return None
    changes = {"backbone.attn_implementation": "flash_attention_2", "backbone.dtype": "bfloat16"}
    changes |= {"training.max_steps": 2, "eval": {"per_length": 1, "periodic_items": 2, "longer_lengths": []}}
    with tempfile.TemporaryDirectory() as folder:
        trained = numvalue.train("nupa-study", out=folder, overrides=changes).model
    return trained.backbone.config._attn_implementation == "flash_attention_2"


def a_table_is_fitted_on_the_gpu(model, batch):
    if model.device.type != "cuda":
        return None
    rows = np.random.default_rng(0).random((300, 2))
    fitted = numvalue.NumValueRegressor(n_models=1, max_steps=100).fit(rows, rows.sum(1))
    return fitted._ensemble.networks.models[0].device.type == "cuda" and fitted.score(rows, rows.sum(1)) > 0.8


CHECKS = (
    gru_weights_stay_in_place,
    gru_avoids_float16_under_bf16_autocast,
    gru_has_a_backward_in_eval_mode,
    a_training_forward_waits_at_most_4_times,
    a_cache_goes_on_after_the_end_token,
    a_recipe_trains_with_flash_attention,
    a_table_is_fitted_on_the_gpu,
)


def run(sizes, device):
    table("Check", "Passes")
    passed = []
    for check in CHECKS:
        model, tokenizer = fresh_llama("gru", sizes)
        passed.append(check(model.to(device), training_batch(tokenizer, sums([25, 45]), device)))
        row(check.__name__.replace("_", " "), {None: "not run here", True: "yes", False: "NO"}[passed[-1]])
    return False not in passed
