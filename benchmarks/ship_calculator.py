"""Put a run of `chat-calculator` into the package: python benchmarks/ship_calculator.py RUN

To stay under 8 MB, the weights are rounded to float16, and what the backbone's tokenizer tells is left out.
"""

import shutil
import sys
from pathlib import Path

from safetensors.torch import load_file, save

run, folder = Path(sys.argv[1]), Path(__file__).parents[1] / "numvalue/models/smollm2-calculator"
folder.mkdir(parents=True, exist_ok=True)
weights = {name: each.half() for name, each in load_file(run / "model.safetensors").items() if name != "token_texts"}
(folder / "model.safetensors").write_bytes(save(weights))
for name in ("config.json", "generation_config.json"):
    shutil.copy(run / name, folder)
