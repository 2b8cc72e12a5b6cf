#!/usr/bin/env bash
# Proves with the real trainers, on the CPU, that a run resumes from what comes back from JAX.
# Usage: scripts/trainers/resume.sh [hugging_face] [deepspeed] [lightning] [megatron] [peft]
set -euo pipefail
cd "$(dirname "$0")/../.."
scripts/setup.sh
libraries=${STATEBRIDGE_TRAINERS:-$PWD/build/trainers}/libraries

# They go beside .venv and without their dependencies, so that they use its torch.
if [ ! -e "$libraries/ready" ]; then
  DS_BUILD_OPS=0 .venv/bin/pip install -q --no-deps --no-build-isolation --upgrade --target "$libraries" \
    accelerate==1.16.0 peft==0.22.0 deepspeed==0.20.3 lightning==2.6.6 megatron-core==0.16.1 \
    hjson py-cpuinfo ninja lightning-utilities torchmetrics omegaconf antlr4-python3-runtime==4.9.3
  touch "$libraries/ready"
fi

export PATH=$PWD/.venv/bin:$PATH PYTHONPATH=$PWD:$libraries
export JAX_PLATFORMS=cpu DS_ACCELERATOR=cpu HF_HUB_OFFLINE=1 GLOO_SOCKET_IFNAME=lo OMP_NUM_THREADS=1
[ $# -gt 0 ] || set -- hugging_face deepspeed lightning megatron peft
status=0
for trainer in "$@"; do
  python "scripts/trainers/resume_$trainer.py" || status=1
done
exit $status
