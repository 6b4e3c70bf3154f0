"""A Hugging Face script that knows nothing of torchrelay."""

import sys

import torch
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments
from transformers.trainer_utils import get_last_checkpoint


def main(output, model):
    tokens = torch.randint(100, (320, 16), generator=torch.Generator().manual_seed(0))
    args = TrainingArguments(output, use_cpu=True, num_train_epochs=2, save_steps=5, disable_tqdm=True)
    data = [{"input_ids": each, "labels": each} for each in tokens]
    trainer = Trainer(AutoModelForCausalLM.from_pretrained(model), args, train_dataset=data)
    trainer.accelerator.wait_for_everyone()
    trainer.train(resume_from_checkpoint=get_last_checkpoint(output))
    if trainer.is_world_process_zero():
        print(f"finished on {args.world_size} ranks")


if __name__ == "__main__":
    main(*sys.argv[1:])
