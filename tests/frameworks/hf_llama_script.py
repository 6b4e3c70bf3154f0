"""A tiny Llama, trained with LoRA or by TRL's GRPO."""

import hashlib

import torch
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import (
    LlamaConfig,
    LlamaForCausalLM,
    PreTrainedTokenizerFast,
    Trainer,
    TrainingArguments,
    set_seed,
)
from trl import GRPOConfig, GRPOTrainer

from tests.frameworks.faults import Faults
from tests.train.launcher import note
from torchrelay.train.hf import RelayCallback

WORDS = ["pad", "end", *(f"w{number}" for number in range(12))]


def llama():
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    tokens = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 1}
    return LlamaForCausalLM(LlamaConfig(vocab_size=len(WORDS), **sizes, **tokens))


def noting(base, faults, key):
    class Noting(base):
        def compute_loss(self, model, inputs, *rest, **options):
            faults.see(self.state.global_step + 1, inputs[key][:, 0])
            return super().compute_loss(model, inputs, *rest, **options)

    return Noting


def lora(settings, faults):
    model = get_peft_model(llama(), LoraConfig(r=2, lora_dropout=0.3, task_type="CAUSAL_LM"))
    texts = [[first, 3, first, 5] for first in range(2, len(WORDS))]
    return noting(Trainer, faults, "input_ids")(
        model,
        TrainingArguments(**settings),
        train_dataset=[{"input_ids": each, "labels": each} for each in texts],
        callbacks=[RelayCallback()],
    )


def grpo(settings, faults):
    words = Tokenizer(models.WordLevel({word: number for number, word in enumerate(WORDS)}, unk_token="pad"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    names = ["input_ids", "attention_mask"]
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="pad", eos_token="end", model_input_names=names
    )

    def reward(completions, **_):
        return [float(len(each)) for each in completions]

    return noting(GRPOTrainer, faults, "prompt_ids")(
        llama(),
        reward,
        GRPOConfig(num_generations=2, max_completion_length=3, gradient_checkpointing=False, **settings),
        train_dataset=Dataset.from_dict({"prompt": WORDS[2:6]}),
        processing_class=tokenizer,
        callbacks=[RelayCallback()],
    )


def main(folder, method, options=None, **faults):
    set_seed(0)
    settings = {
        "output_dir": str(folder),
        "use_cpu": True,
        "bf16": False,
        "per_device_train_batch_size": 4,
        "learning_rate": 0.01,
        "max_steps": 8,
        "disable_tqdm": True,
        "report_to": [],
        **(options or {}),
    }
    trainer = {"lora": lora, "grpo": grpo}[method](settings, Faults(**faults))
    trainer.train()
    weights = torch.cat([each.detach().flatten() for each in trainer.model.parameters()])
    note("weights", hashlib.sha256(weights.numpy().tobytes()).hexdigest())
