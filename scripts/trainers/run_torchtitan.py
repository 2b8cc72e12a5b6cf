"""Runs torchtitan 0.3.0's own trainer on CPU ranks. Started by check.py, in torchtitan's environment, under torchrun.

Only what needs a GPU is replaced. None of its checkpoint code is.
"""

import json
import os
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
from torchtitan.tools import utils

job = SimpleNamespace(**json.loads(sys.argv[1]))


class Host:
    """Stands in for torch.cuda."""

    def __getattr__(self, name):
        answers = {
            "device_count": 1,
            "current_device": 0,
            "get_device_name": "cpu",
            "get_device_properties": SimpleNamespace(total_memory=1 << 30),
            "memory_stats": {},
        }
        return lambda *_, **__: answers.get(name)


utils.device_type, utils.device_module = "cpu", Host()  # before the modules that copy them are imported


def patch():
    from torchtitan.distributed import utils as distributed
    from torchtitan.models.common.attention import FlexAttention
    from torchtitan.models.common.decoder import Decoder

    def attend(self, q_BLNH, k_BLNH, v_BLNH, *, scale=None, enable_gqa=False, **_):
        q, k, v = (tensor.transpose(1, 2) for tensor in (q_BLNH, k_BLNH, v_BLNH))
        options = {"is_causal": True, "scale": scale, "enable_gqa": enable_gqa}
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, **options).transpose(1, 2)

    FlexAttention.forward = attend
    Decoder.get_attention_masks = lambda *_, **__: None
    distributed.set_pg_timeouts = lambda *_, **__: None


def data(folder):
    from datasets import Dataset
    from tokenizers import Tokenizer, models, pre_tokenizers
    from torchtitan.hf_datasets import DatasetConfig, text_datasets

    words = ["<s>", "</s>", *map(str, range(job.vocabulary - 2))]
    tokenizer = Tokenizer(models.WordLevel({word: number for number, word in enumerate(words)}, "</s>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens(words[:2])
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"bos_token": "<s>", "eos_token": "</s>"}))
    texts = [" ".join(row) for row in np.random.default_rng(0).choice(words[2:], (64, 30))]
    text_datasets.DATASETS["tiny"] = DatasetConfig(
        "tiny", lambda _: Dataset.from_dict({"text": texts}), lambda row: row["text"]
    )


def configuration():
    from torchtitan.components.loss import CrossEntropyLoss
    from torchtitan.components.optimizer import default_adamw
    from torchtitan.models import llama3
    from torchtitan.models.llama3.config_registry import llama3_debugmodel

    config = llama3_debugmodel()
    model = config.model_spec.model
    model.dim = model.tok_embeddings.embedding_dim = model.norm.normalized_shape = model.lm_head.in_features = job.width
    model.vocab_size = model.tok_embeddings.num_embeddings = model.lm_head.out_features = job.vocabulary
    model.enable_weight_tying = job.tied
    rope = llama3.ComplexRoPE.Config(dim=job.head_dim, max_seq_len=64, theta=10_000)
    gqa = llama3.make_gqa_config
    llama3.make_gqa_config = lambda **options: gqa(head_dim=job.head_dim, **options)
    sizes = {
        "n_layers": job.layers,
        "dim": job.width,
        "n_heads": job.heads,
        "n_kv_heads": job.kv_heads,
        "hidden_dim": job.hidden,
    }
    model.layers = llama3._build_llama3_layers(**sizes, rope=rope, fuse_qkv=job.fused, attn_backend="flex")

    config.dump_folder, config.hf_assets_path = job.folder, f"{job.folder}/tokenizer-{os.environ['RANK']}"
    data(Path(config.hf_assets_path))
    config.loss = CrossEntropyLoss.Config(global_vocab_size=job.vocabulary)
    config.optimizer, config.activation_checkpoint = default_adamw(lr=0.05), None
    config.lr_scheduler.total_steps = 10
    config.dataloader.dataset, config.parallelism.spmd_backend = "tiny", "partial_dtensor"
    training = config.training
    training.steps, training.seq_len, training.local_batch_size = job.steps, 16, 2
    training.mixed_precision_param, training.disable_cuda_graphs = "float32", True
    config.checkpoint.enable, config.checkpoint.interval, config.checkpoint.keep_latest_k = True, 1, 0
    return config


def main():
    patch()
    trainer = configuration().build()
    (model,) = trainer.model_parts
    torch.manual_seed(torch.distributed.get_rank())  # on the CPU, every rank would draw the same shard
    for parameter in model.parameters():
        parameter.data.to_local().normal_(float(parameter.dim() == 1), 0.2)
    for module in model.modules():
        if isinstance(module, torch.distributed.fsdp.FSDPModule):
            module.set_force_sum_reduction_for_comms(True)  # gloo has no PREMUL_SUM
    trainer.train()
    with torch.no_grad():
        np.save(f"{job.folder}/logits-{torch.distributed.get_rank()}.npy", model(torch.tensor(job.tokens)).numpy())
    trainer.close()
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
