"""A tiny Llama, trained with LoRA, under FSDP2 or by TRL's GRPO."""

import os

import torch
from accelerate import DistributedType, PartialState
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from tokenizers import Tokenizer, models, pre_tokenizers
from torch.distributed.tensor import DTensor
from transformers import (
    LlamaConfig,
    LlamaForCausalLM,
    PreTrainedTokenizerFast,
    Trainer,
    TrainingArguments,
    set_seed,
)
from trl import GRPOConfig, GRPOTrainer

from tests.train.frameworks.faults import Faults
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


def on_texts(model, settings, faults):
    texts = [[first, 3, first, 5] for first in range(2, len(WORDS))]
    return noting(Trainer, faults, "input_ids")(
        model,
        TrainingArguments(**settings),
        train_dataset=[{"input_ids": each, "labels": each} for each in texts],
        callbacks=[RelayCallback()],
    )


def lora(settings, faults):
    config = LoraConfig(r=2, lora_dropout=0.3, task_type="CAUSAL_LM")
    return on_texts(get_peft_model(llama(), config), settings, faults)


def lora_and_more(settings, faults):
    """A layer of the base model trains too, and a BatchNorm keeps statistics."""
    base = llama()
    base.model.norm = torch.nn.BatchNorm1d(4, affine=False)
    model = get_peft_model(base, LoraConfig(r=2, task_type="CAUSAL_LM"))
    base.model.layers[0].input_layernorm.requires_grad_()
    return on_texts(model, settings, faults)


def fsdp(settings, faults):
    """Accelerate turns FSDP on only for accelerators, so these CPUs pass for GPUs."""
    PartialState(cpu=True).distributed_type = DistributedType.MULTI_GPU
    config = {"version": 2, "cpu_ram_efficient_loading": False, "state_dict_type": "SHARDED_STATE_DICT"}
    sharding = {
        "fsdp": "full_shard",
        "fsdp_config": config,
        "accelerator_config": {"use_configured_state": True},
    }
    os.environ.update(FSDP_VERSION="2", FSDP_STATE_DICT_TYPE="SHARDED_STATE_DICT")  # Where 4.57 looks.
    return on_texts(llama(), settings | sharding | {"use_cpu": False}, faults)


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
    methods = {each.__name__: each for each in (lora, lora_and_more, fsdp, grpo)}
    trainer = methods[method](settings, Faults(**faults))
    trainer.train()
    parameters = list(trainer.model.parameters())
    whole = [each.full_tensor() if isinstance(each, DTensor) else each for each in parameters]
    note("is sharded", all(isinstance(each, DTensor) for each in parameters))
    note(
        "weights",
        torch.cat([each.detach().flatten() for each in (*whole, *trainer.model.buffers())]).tolist(),
    )
