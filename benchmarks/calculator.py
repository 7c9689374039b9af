"""A calculator beside three controls: its backbone, its adapter without the head, and that adapter with a fixed rule.

    python benchmarks/calculator.py smollm2-calculator --data FOLDER --out results/calculator/smollm2-135m.json

FOLDER has svamp/SVAMP.json, gsm8k/test.jsonl and wikitext2/wiki.test.raw. Each figure is added to the file as it is
measured, and one that is there already is kept. The prompts in `calculator-prompts/` were written by a language model
that had not seen the training text.
"""

import argparse
import json
import operator
import re
from fractions import Fraction
from pathlib import Path
from random import Random

import torch
from filelock import FileLock
from timing import describe, least_seconds, prepare

import numvalue
from numvalue.calculator.head import Choice
from numvalue.calculator.made_up import lines, number
from numvalue.calculator.programs import FIXED, PROGRAMS
from numvalue.data.example import Example, as_chat
from numvalue.eval.answers import final_answer
from numvalue.inference.complete import Questions, generate_all

PROMPTS = Path(__file__).with_name("calculator-prompts")
OPERATIONS = {"+": operator.add, "-": operator.sub, "×": operator.mul, "*": operator.mul}
OPERATIONS |= {"÷": operator.truediv, "/": operator.truediv}
METHODS = ("head", "rule", "adapter", "backbone")


def open_model(run, method):
    model, tokenizer = numvalue.load(run, calculator=method != "adapter")
    if method == "backbone":
        named = model.config.named_backbone
        model = numvalue.load(named["backbone"], revision=named.get("revision"), dtype="float32")[0]
    if method == "rule":  # it always completes an expression before `=`, and does nothing else
        expression = torch.eye(len(PROGRAMS))[PROGRAMS.index(FIXED[0])].log()
        model.calculator_head.forward = lambda reads, places, starts: Choice(
            torch.tensor([9.0 if each.expression else -9.0 for each in starts]), expression.expand(len(starts), -1)
        )
    return model, tokenizer


def replies(model, tokenizer, prompts, budgets):
    questions = Questions.of([as_chat(Example(each, "")) for each in prompts], tokenizer, model.config)
    return generate_all(model, tokenizer, questions, budgets, 32, progress=False)


def value(text):
    return Fraction(text.replace(",", "").replace("$", "").replace("−", "-"))


def is_right(reply, true):
    """By its last number, or by the one that it calls its answer. One that does not end needs two decimals."""
    numbers = [each.text for each in numvalue.find_numbers(reply.text)[-1:]]
    for text in filter(
        lambda text: re.fullmatch(r"[-−$0-9,.]+", text), [*numbers, final_answer(reply.text, finished=True)]
    ):
        places, ends = len(text.partition(".")[2]), (true * 10**80).denominator == 1
        if value(text) == true or (not ends and places >= 2 and value(text) == round(true, places) != 0):
            return True
    return False


def accuracy(model, tokenizer, items):
    """`items` are (group, prompt, true value). A reply has room to restate the numbers, and to work on them."""
    budgets = [-(-(96 + 2 * len(re.findall("[0-9,]", prompt))) // 32) * 32 for _, prompt, _ in items]
    written = replies(model, tokenizer, [prompt for _, prompt, _ in items], budgets)
    right = [is_right(reply, true) for reply, (*_, true) in zip(written, items, strict=True)]
    return summary(items, right) | {"unfinished": sum(not each.finished for each in written)}


def summary(items, right):
    groups = {
        name: [each for each, item in zip(right, items, strict=True) if name in item[0]]
        for names, *_ in items
        for name in names
    }
    return {
        "right": sum(right) / len(right),
        "items": len(right),
        "by_group": {name: round(sum(own) / len(own), 3) for name, own in sorted(groups.items())},
        "each": "".join(str(int(each)) for each in right),
    }


def is_trained(pattern):
    """Whether training can have this wording, but for its case and its last mark. Plain ones coincide."""

    def plain(text):
        return text.lower().rstrip("?.")

    signs = [f"{gap}{sign}{gap}" for sign in "+-*×x/÷" for gap in ("", " ")]
    signs += [f" {word} " for word in ("plus", "minus", "times", "multiplied by", "divided by", "over")]
    known = [each.replace("{}", f"{{a}}{sign}{{b}}") for each in lines("askings") for sign in signs]
    return plain(pattern) in map(plain, known + [each.partition(" | ")[2] for each in lines("wordings")])


def wordings(model, tokenizer, options):
    items = [each for each in wording_items() if "also in training" not in each[0]]
    return accuracy(model, tokenizer, items[: options.items])


def wording_items():
    rng, items = Random(0), []
    for line in (PROMPTS / "wordings.txt").read_text(encoding="utf-8").splitlines():
        style, expression, pattern = line.split(" | ", 2)
        most, grouped, pointed, signed = rng.randint(1, 30), *(rng.random() < 0.3 for _ in range(3))
        texts = []
        for digits in rng.sample([most, rng.randint(1, most)], 2):
            decimals = rng.randrange(digits) * pointed
            texts.append(
                number(
                    rng, digits - decimals, decimals=decimals, negative=signed and rng.random() < 0.5, grouped=grouped
                )
            )
        prompt = pattern.replace("\\n", "\n").replace("{a}", texts[0]).replace("{b}", texts[1])
        size = f"{(most - 1) // 10 * 10 + 1}-{(most - 1) // 10 * 10 + 10} digits"
        groups = ["also in training"] if is_trained(pattern.replace("\\n", "\n")) else [style, expression, size]
        items.append((groups, prompt, OPERATIONS[expression[2]](*map(value, texts))))
    return Random(1).sample(items, len(items))


def expressions(model, tokenizer, options):
    """Written expressions of three small numbers, with the brackets first, last, or left out."""
    rng, items = Random(0), []
    for at in range(options.items or 48):
        (a, b, c), (first, second) = rng.sample(range(2, 1000), 3), rng.choices("+-*/", k=2)
        one, other = OPERATIONS[first], OPERATIONS[second]
        tighter = second in "*/" and first in "+-"
        group = ("brackets first", "brackets last", "no brackets")[at % 3]
        text = ("({} {} {}) {} {}", "{} {} ({} {} {})", "{} {} {} {} {}")[at % 3].format(a, first, b, second, c)
        last = at % 3 == 1 or (at % 3 == 2 and tighter)
        true = one(a, other(Fraction(b), c)) if last else other(one(Fraction(a), b), c)
        wording = rng.choice(["Can you tell me the value of {}?", "I have to figure out {} for work.", "Result of {}:"])
        items.append(((group,), wording.format(text), true))
    return accuracy(model, tokenizer, items)


def svamp(model, tokenizer, options, large=False):
    """Problems with one operation, whose operands both stand in the text as digits. Large numbers keep their order."""
    items, rng = [], Random(0)
    for each in json.loads((options.data / "svamp/SVAMP.json").read_text(encoding="utf-8")):
        text = f"{each['Body'].rstrip('. ')}. {each['Question']}"
        match = re.fullmatch(r"\( (\d+)\.0 ([-+*/]) (\d+)\.0 \)", each["Equation"])
        if not match or not {match[1], match[3]} <= {*(found := re.findall(r"\d+", text))}:
            continue
        (a, sign, b), known = match.groups(), sorted(set(found), key=int)
        drawn = sorted(rng.randrange(10 ** (size - 1), 10**size) for size in rng.choices(range(5, 10), k=len(known)))
        new = dict(zip(known, drawn if large else map(int, known), strict=True))
        if large and sign == "/" and a != b:
            new[b] = rng.randrange(10**4, 10**6)
            new[a] = new[b] * rng.randrange(2, 999)
        prompt = re.sub(r"\d+", lambda digits, new=new: str(new[digits[0]]), text)
        group = "an irrelevant number" if len(found) > 2 else "two numbers"
        items.append(((sign, group), prompt, OPERATIONS[sign](Fraction(new[a]), new[b])))
    return accuracy(model, tokenizer, Random(1).sample(items, options.items or 120)) | {"offered": len(items)}


def svamp_large(model, tokenizer, options):
    return svamp(model, tokenizer, options, large=True)


@torch.no_grad()
def gsm8k(model, tokenizer, options):
    """With the true text before it, a result is right if each of its tokens is the likeliest, and then no digit."""
    right = []
    for line in (options.data / "gsm8k/test.jsonl").read_text(encoding="utf-8").splitlines()[: options.items or 50]:
        row, results = json.loads(line), []
        text = tokenizer.apply_chat_template(
            [{"role": "user", "content": row["question"]}], tokenize=False, add_generation_prompt=True
        )
        for at, piece in enumerate(re.split("<<.*?>>", row["answer"])):
            if at and re.search(r"=[ $]*\Z", text) and (match := re.match(r"-?[0-9,]*\.?[0-9]+", piece)):
                results.append((len(text), len(text) + match.end()))
            text += piece
        encoded = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)
        ids, spans = encoded["input_ids"], encoded["offset_mapping"]
        likeliest = model(torch.tensor([ids]), use_cache=False).logits[0].argmax(1).tolist()
        for start, end in results:
            own = [at for at, (left, right_end) in enumerate(spans) if left < end and right_end > start]
            same = all(likeliest[at - 1] == ids[at] for at in own)
            right.append(same and not tokenizer.decode(likeliest[own[-1]])[:1].isdigit())
    return {"right": sum(right) / len(right), "items": len(right)}


def wikitext(model, tokenizer, options):
    """Paragraphs from all over the file, each scored by itself."""
    text = re.sub(r" @([-,.])@ ", r"\1", (options.data / "wikitext2/wiki.test.raw").read_text(encoding="utf-8"))
    paragraphs = Random(0).sample([each for each in text.splitlines() if 400 < len(each) < 2000], options.items or 32)
    found = [numvalue.perplexity(model, tokenizer, each) for each in paragraphs]
    size = sum(each["bytes"] for each in found)
    return {"bits_per_byte": sum(each["bits_per_byte"] * each["bytes"] for each in found) / size, "bytes": size}


def no_sums(model, tokenizer, options):
    """The first 24 tokens of each reply, to compare with the other methods'."""
    prompts = (PROMPTS / "no-sums.txt").read_text(encoding="utf-8").splitlines()[: options.items]
    written = [each.text for each in replies(model, tokenizer, prompts, [24] * len(prompts))]
    return {"sums": sum(bool(re.match(r"\(?-?[0-9][0-9,.%]* [-+*/×÷] ", each)) for each in written), "replies": written}


def speed(model, tokenizer, options):
    """The time of `generate()` for each token, over that of the model without its head."""
    prompts = {
        "a product": "What is 48,213.75 times 9,177?",
        "no number": "Describe a harbour at dawn.",
        "division by zero": "What is 17 / 0?",
        "a number past the limit": f"What is {'7' * 1030} + 1?",
        "a thousand numbers": "Add " + ",".join("12" * 500),
        "deep brackets": "What is " + "(" * 300 + "1 + 1" + ")" * 300 + "?",
    }
    ratios = {}
    for name, prompt in prompts.items():
        inputs = tokenizer.apply_chat_template(
            [{"role": "user", "content": prompt}], add_generation_prompt=True, return_tensors="pt"
        )
        settings = {"min_new_tokens": 32, "max_new_tokens": 32, "do_sample": False}
        jobs = {
            each: lambda each=each, inputs=inputs, settings=settings: each.generate(**inputs, **settings)
            for each in (model, model.backbone)
        }
        seconds = least_seconds(jobs, rounds=4 if len(prompt) < 100 else 1)
        ratios[name] = round(seconds[model] / seconds[model.backbone], 3)
    return {"ratios": ratios, "machine": describe()}


MEASURES = (wordings, expressions, svamp, svamp_large, gsm8k, wikitext, no_sums, speed)


def main():
    measures = {each.__name__: each for each in MEASURES}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run")
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--measures", nargs="+", choices=measures, default=list(measures))
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS)
    parser.add_argument("--items", type=int, help="fewer of each measure")
    options = parser.parse_args()
    prepare()
    options.out.parent.mkdir(parents=True, exist_ok=True)

    def stored():
        return json.loads(options.out.read_text(encoding="utf-8")) if options.out.exists() else {}

    for method in options.methods:
        model, tokenizer = open_model(options.run, method)
        for name in options.measures:
            if method not in stored().get(name, {}) and (name != "speed" or method == "head"):
                found = measures[name](model, tokenizer, options)
                with FileLock(f"{options.out}.lock"):
                    results = stored()
                    results.setdefault(name, {})[method] = found
                    options.out.write_text(json.dumps(results, indent=1, ensure_ascii=False) + "\n", encoding="utf-8")
                print(
                    method,
                    name,
                    {key: each for key, each in found.items() if key not in ("each", "replies")},
                    flush=True,
                )


if __name__ == "__main__":
    main()
