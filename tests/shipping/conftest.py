import pytest
import torch

import numvalue

TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)


@pytest.fixture
def make_adapter(make_backbone, base_tokenizer, tmp_path, monkeypatch):
    """Saves "adapter" over "base" in the current folder. Its weights are far from their start."""
    peft = pytest.importorskip("peft")
    monkeypatch.chdir(tmp_path)

    def make(tied=False, **options):
        make_backbone(tie_word_embeddings=tied).save_pretrained("base")
        base_tokenizer.save_pretrained("base")
        model, tokenizer = numvalue.attach("base", encoder_size=16, gentle_start=False, **options)
        tokenizer.chat_template = TEMPLATE
        model = peft.get_peft_model(model, numvalue.lora_config(model, r=2))
        for name, weight in model.named_parameters():
            if "lora_B" in name or "trainable_tokens" in name:
                torch.nn.init.normal_(weight, std=0.1 if "lora_B" in name else 0.5)
        model.save_pretrained("adapter")
        return numvalue.load("adapter")

    return make
