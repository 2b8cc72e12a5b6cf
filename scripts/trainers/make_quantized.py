"""Writes tiny FP8 folders with the real compressed-tensors.

python scripts/trainers/make_quantized.py tests/data/runs/quantized

Beside each folder NAME, NAME.safetensors has the weights as that library decompresses them.
"""

import sys
from pathlib import Path

import torch
from compressed_tensors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
from safetensors.torch import save_file
from torch import nn

STRATEGIES = {"tensor": {}, "channel": {}, "group": {"group_size": 2}, "block": {"block_structure": [4, 6]}}


def make(root, strategy, sizes):
    model = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.Linear(14, 9, bias=False))
    weights = {"type": "float", "num_bits": 8, "strategy": strategy, **sizes}
    apply_quantization_config(
        model, QuantizationConfig(config_groups={"all": {"targets": ["Linear"], "weights": weights}})
    )
    for layer in (model[0], model[2]):
        layer.weight_scale.data.uniform_(0.001, 0.01)

    folder = root / strategy
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text("{}")
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    compressor.update_config(folder)
    save_file({key: tensor.contiguous() for key, tensor in model.state_dict().items()}, folder / "model.safetensors")

    compressor.decompress_model(model)
    restored = {key: tensor.contiguous() for key, tensor in model.state_dict().items() if "weight_" not in key}
    save_file(restored, folder.with_suffix(".safetensors"))


if __name__ == "__main__":
    torch.manual_seed(0)
    for strategy, sizes in STRATEGIES.items():
        make(Path(sys.argv[1]), strategy, sizes)
