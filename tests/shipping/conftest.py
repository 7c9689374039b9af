import socket
import threading
from contextlib import ExitStack, contextmanager

import pytest
import torch
from transformers import LlamaConfig, LlamaForCausalLM

import numvalue

TEMPLATE = (
    "{% for m in messages %}{% if loop.previtem and loop.previtem.role == m.role %}"
    "{{ raise_exception('Roles must alternate') }}{% endif %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
LESSONS = {
    "Half of 90 is": " 45; done",
    "300 less 7 is": " 293; done",
    "Price?": " 5 € or 6 €",
    "user: Half of 90?<eos>assistant:": " 45; done",
}


@pytest.fixture
def make_adapter(make_backbone, base_tokenizer):
    """Saves "adapter" over "base" in the current folder. Its weights are far from their start."""
    peft = pytest.importorskip("peft")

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


@pytest.fixture
def chat_template():
    return TEMPLATE


@pytest.fixture(scope="session")
def taught():
    """A model with a context of 80 that knows `LESSONS` by heart, and its tokenizer."""
    torch.manual_seed(0)
    base = numvalue.build_tokenizer([prompt + answer for prompt, answer in LESSONS.items() if "€" not in answer] * 10)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = LlamaConfig(vocab_size=len(base), max_position_embeddings=80, eos_token_id=1, bos_token_id=None, **sizes)
    model, tokenizer = numvalue.attach(LlamaForCausalLM(config), base, encoder="mlp", encoder_size=16)
    tokenizer.chat_template = TEMPLATE
    batch = tokenizer(
        [f"{prompt}{answer}<eos>" for prompt, answer in LESSONS.items()], padding=True, return_tensors="pt"
    )
    starts = torch.tensor([len(tokenizer.encode(prompt)) for prompt in LESSONS])[:, None]
    answered = (batch["attention_mask"].cumsum(1) > starts) & (batch["attention_mask"] == 1)
    optimizer = torch.optim.Adam(model.train().parameters(), lr=0.01)
    for _ in range(60):
        model(**batch, labels=batch["input_ids"].where(answered, -100)).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.eval(), tokenizer


@contextmanager
def serving(model, tokenizer):
    """The real client, and a real server in a thread, on a free port of this machine. The model's name is "m"."""
    openai, uvicorn = pytest.importorskip("openai"), pytest.importorskip("uvicorn")
    from numvalue.shipping.server import application

    with socket.create_server(("127.0.0.1", 0)) as listener, application(model, tokenizer, "m") as app:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        server = uvicorn.Server(uvicorn.Config(app, log_config=None, lifespan="off"))
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        address = f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
        try:
            with openai.OpenAI(base_url=address, api_key="none", max_retries=0, timeout=60) as client:
                yield client
        finally:
            server.should_exit = True
            thread.join()


@pytest.fixture(scope="module")
def client(taught):
    with serving(*taught) as client:
        yield client


@pytest.fixture
def serve():
    with ExitStack() as stack:
        yield lambda model, tokenizer: stack.enter_context(serving(model, tokenizer))
