"""An export's model card: that of its source, less what no longer holds."""

import re
from pathlib import Path
from typing import Any

from huggingface_hub import ModelCard
from transformers import PreTrainedConfig
from yaml import YAMLError

from numvalue.errors import explaining
from numvalue.modeling.card import CARD_FILE, add_usage
from numvalue.modeling.configuration import INSTALL_COMMAND, NumValueConfig
from numvalue.pretrained import Source, find_file

_RECIPE = " `recipe.yaml` has the settings."  # it stays behind
_USAGE = re.compile(r"^## Use\n(?:(?!^#+ [A-Z]).)*?numvalue\.load\(.*?^```$", re.MULTILINE | re.DOTALL)
_VLLM_USAGE = f"""## Use with vLLM

Send each prompt as embeddings: as text, its numbers would have no values. Making the embeddings needs numvalue, which
is not on PyPI. Install it from its repository: `{INSTALL_COMMAND}`.

```python
from numvalue.integrations.vllm import PromptEmbedder
from vllm import LLM

outputs = LLM("FOLDER", enable_prompt_embeds=True).generate(PromptEmbedder("FOLDER").for_llm(["12.5 + 7 ="]))
```"""


def carry_over(source: Source, folder: Path, config: PreTrainedConfig, *, merged: bool, vllm: bool) -> None:
    """Into the export's `folder`. `merged` says that `source` is an adapter, and the export a whole model."""
    ours, path = isinstance(config, NumValueConfig), find_file(source, CARD_FILE)
    if path is None and not ours:
        return
    with explaining(f"The model card {path} is damaged:", "Mend it, or delete it.", ValueError, YAMLError):
        card: Any = ModelCard.load(path) if path else ModelCard("---\ntags: []\n---\n")
    text = card.text.replace(_RECIPE, "").strip() or "# A causal language model with value-aware numbers"
    if merged or (ours and vllm):
        text = _USAGE.sub("", text).strip()
    if merged:
        card.data.library_name = "transformers"
        card.data.tags = [tag for tag in card.data.tags or () if tag != "lora" and ":adapter:" not in tag]
    card.text = f"\n{text}\n\n{_VLLM_USAGE}\n" if ours and vllm else f"\n{text}\n"
    card.save(folder / CARD_FILE)
    if ours and not vllm:
        add_usage(folder, adapter=False, options=vars(config))
