"""Fine-tune a language model with Hugging Face. It can be killed, evicted or resized at any moment.

    torchrelay run --workers 2 examples/hf_finetune.py

It learns the text of --text, by default Python's own reference manual, which needs no download.
"""

import argparse
import os
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import torch
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    Trainer,
    TrainingArguments,
    default_data_collator,
)

from torchrelay.train.hf import RelayCallback


def passages(tokenizer, text: str, length: int, count: int) -> list[dict[str, list[int]]]:
    enough = text[: 16 * length * count]
    tokens = tokenizer(enough, verbose=False)["input_ids"][: length * count]
    starts = range(0, len(tokens) - length + 1, length)
    return [dict.fromkeys(("input_ids", "labels"), tokens[start : start + length]) for start in starts]


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    output = os.environ.get("TORCHRELAY_OUTPUT")
    parser.add_argument("--output", default=output, required=not output, help="a shared folder, or a URL")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on the hub, or a folder")
    parser.add_argument("--text", type=Path, help="a text file to learn")
    parser.add_argument("--passages", type=int, default=512, help="how many to take from the text")
    parser.add_argument("--length", type=int, default=64, help="tokens in a passage")
    parser.add_argument("--global-batch", type=int, default=16)
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--save-every", type=int, default=20, metavar="STEPS")
    return parser.parse_args()


def main() -> None:
    args = parse_args()
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    text = args.text.read_text() if args.text else "\n".join(topics.values())
    data = passages(tokenizer, text, args.length, args.passages)
    held_out = max(1, len(data) // 16)
    trainer = Trainer(
        model=AutoModelForCausalLM.from_pretrained(args.model),
        args=TrainingArguments(
            output_dir=tempfile.gettempdir() if "://" in args.output else args.output,
            use_cpu=not torch.cuda.is_available(),  # Without it, each rank on a CPU trains alone.
            per_device_train_batch_size=8,  # At most: the callback fits it to the global batch.
            num_train_epochs=args.epochs,
            eval_strategy="epoch",
            save_steps=args.save_every,
            save_total_limit=2,
            logging_steps=10,
            disable_tqdm=True,
            ddp_find_unused_parameters=False,
        ),
        train_dataset=data[held_out:],
        eval_dataset=data[:held_out],
        processing_class=tokenizer,
        data_collator=default_data_collator,
        callbacks=[RelayCallback(args.output, global_batch=args.global_batch)],
    )
    trainer.train()

    loss = trainer.evaluate()["eval_loss"]
    if trainer.is_world_process_zero():
        print(f"held-out loss: {loss:.3f}", flush=True)


if __name__ == "__main__":
    main()
