"""A language model that is made on the spot, in the files of a real one. It needs no torch."""

import json
import string

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, models

WIDTH, POSITIONS = 16, 64


def write_tiny_gpt2(folder):
    folder.mkdir()
    vocabulary = {token: number for number, token in enumerate(["<end>", *string.printable])}
    Tokenizer(models.BPE(vocabulary, [], unk_token="<end>")).save(str(folder / "tokenizer.json"))
    tokenizer = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<end>", "bos_token": "<end>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(tokenizer))
    config = {"model_type": "gpt2", "vocab_size": len(vocabulary), "bos_token_id": 0, "eos_token_id": 0}
    config |= {"n_embd": WIDTH, "n_positions": POSITIONS, "n_layer": 1, "n_head": 2}
    config |= dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), 0.0)
    (folder / "config.json").write_text(json.dumps(config))

    random = np.random.default_rng(0)
    tensors = {
        "wte.weight": random.normal(0, 0.02, (len(vocabulary), WIDTH)),
        "wpe.weight": random.normal(0, 0.02, (POSITIONS, WIDTH)),
    }
    for name in ("h.0.ln_1", "h.0.ln_2", "ln_f"):
        tensors |= {f"{name}.weight": np.ones(WIDTH), f"{name}.bias": np.zeros(WIDTH)}
    widths = {"attn.c_attn": (1, 3), "attn.c_proj": (1, 1), "mlp.c_fc": (1, 4), "mlp.c_proj": (4, 1)}
    for name, (inputs, outputs) in widths.items():
        tensors[f"h.0.{name}.weight"] = random.normal(0, 0.02, (inputs * WIDTH, outputs * WIDTH))
        tensors[f"h.0.{name}.bias"] = np.zeros(outputs * WIDTH)
    weights = {f"transformer.{name}": each.astype("float32") for name, each in tensors.items()}
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})
    return folder
