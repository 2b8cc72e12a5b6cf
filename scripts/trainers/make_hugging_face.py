"""Makes tests/data/runs/hugging_face with the real Trainer and accelerate: `make_hugging_face.py FOLDER`."""

import sys
from pathlib import Path

from hugging_face_jobs import Job, launch

SMALL = {"layers": 1, "stop": 3}
BY_RANKS = {
    3: [
        Job("trainer-ddp", frozen=["model.layers.1.mlp.down_proj.weight"], stop=3),
        Job("accelerate-ddp", "accelerate", accumulation=2, fp16_skips=[0], **SMALL),
    ],
    1: [
        Job("trainer-frozen", frozen=["model.layers.0.self_attn.k_proj.weight"], max_shard_size="2KB", **SMALL),
        Job("trainer-mixtral", model="mixtral", **SMALL),
        Job("trainer-lora", model="lora", stop=3),
    ],
    2: [
        Job("accelerate-fsdp", "accelerate", strategy="SHARDED_STATE_DICT", **SMALL),
        Job("trainer-fsdp-full", strategy="FULL_STATE_DICT", **SMALL),
        Job("trainer-zero2", strategy="zero2", **SMALL),
    ],
}


def main(folder):
    folder.mkdir(parents=True, exist_ok=True)
    for ranks, jobs in BY_RANKS.items():
        launch(ranks, folder, jobs)
    for pattern in ("*/batches-*.pt", "*/losses.json", "*/*/README.md", "*/*/*.py"):
        for file in folder.glob(pattern):
            file.unlink()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
