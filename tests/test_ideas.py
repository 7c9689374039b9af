"""The trials' plugins register classes, and one patches the model, so they run in a process of their own."""

from pathlib import Path

BENCHMARKS = Path(__file__).parents[1] / "benchmarks"
CHECKS = """
import sys, torch, numvalue
from numvalue.studies.study import load_study
from numvalue.training.models import build_model

sys.path.insert(0, sys.argv[1])
import ideas, place_offsets

trials = load_study(f"{sys.argv[1]}/studies/ideas.yaml").trials({"backbone.init": "default"})
for trial in trials[4:7]:
    torch.manual_seed(0)
    model, tokenizer = build_model(trial.recipe, lambda: ["12 + 7 = 19"])
    prompt = tokenizer("12 + 7 =", return_tensors="pt")["input_ids"]

    def run(answer):
        ids = torch.cat([prompt, tokenizer(answer, return_tensors="pt")["input_ids"]], 1)
        return ids, model(ids, labels=ids.where(torch.arange(ids.shape[1]) >= prompt.shape[1], -100))

    model.train()
    run(" 19.5")[1].loss.backward()
    assert all(weight.grad is not None for weight in model.parameters()), trial.label
    model.eval()
    (ids, short), (_, long) = run(" 19.5"), run(" 1934")
    torch.testing.assert_close(short.logits[:, :-2], long.logits[:, :-2])  # the true length does not leak
    written = model.generate(
        prompt,
        max_new_tokens=5,
        prefix_allowed_tokens_fn=lambda _, seen: [int(ids[0, len(seen)])],
        output_logits=True,
        return_dict_in_generate=True,
    )
    torch.testing.assert_close(torch.stack(written.logits, 1), short.logits[:, -6:-1], atol=1e-5, rtol=0)
    print(trial.label)

digits = torch.tensor([[9, 1, *[10] * 6, 5, *[10] * 7]])
numbers = numvalue.NumberDigits.of([numvalue.numerals.parse_numeral("19.5")], "cpu")
assert ideas.Digits(model.config).loss(50.0 * torch.nn.functional.one_hot(digits, 11), numbers) < 1e-6
"""


def test_each_idea_trains_stays_causal_and_generates_as_it_scores(run_python):
    printed = run_python(CHECKS, BENCHMARKS)

    assert printed.splitlines() == ["Digit head", "Place offsets", "Reused layers"]
