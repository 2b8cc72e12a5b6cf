"""Runs MaxText 0.2.5 on the CPU with its cloud features off. Started by check.py, in MaxText's environment."""

import json
import runpy
import sys
from importlib.resources import files

import numpy as np

OFF = """
    enable_goodput_recording monitor_goodput monitor_step_time_deviation enable_gcp_goodput_metrics
    enable_gcp_step_deviation_metrics enable_tensorboard use_vertex_tensorboard gcs_metrics save_config_to_gcs
    managed_mldiagnostics enable_checkpoint_cloud_logger report_heartbeat_metric_for_gcp_monitoring
    report_performance_metric_for_gcp_monitoring log_config enable_dropout async_checkpointing
"""
BASE = dict.fromkeys(OFF.split(), "false") | {
    "hardware": "cpu",
    "skip_jax_distributed_system": "true",
    "jax_cache_dir": "",
    "dataset_type": "synthetic",
    "attention": "dot_product",
    "dtype": "float32",
    "max_target_length": 16,
    "max_prefill_predict_length": 8,
    "per_device_batch_size": 2,
    "learning_rate": 1e-2,
    "learning_rate_schedule_steps": 10,
    "run_name": "run",
}


def arguments(settings):
    return ["maxtext", str(files("maxtext") / "configs/base.yml"), *(f"{k}={v}" for k, v in (BASE | settings).items())]


def logits(settings, tokens, out):
    """Saves the logits, and the weights as MaxText's model holds them."""
    from flax import nnx
    from maxtext.configs import pyconfig
    from maxtext.utils.model_creation_utils import from_pretrained

    model, mesh = from_pretrained(
        pyconfig.initialize(arguments(settings | {"convert_checkpoint_if_possible": "false"}))
    )
    tokens = np.array(tokens)
    positions = np.broadcast_to(np.arange(tokens.shape[1]), tokens.shape)
    with mesh:
        result = model(tokens, positions, np.ones_like(tokens), enable_dropout=False)
    weights = {"/".join(map(str, path)): leaf[...] for path, leaf in nnx.to_flat_state(nnx.state(model, nnx.Param))}
    np.savez(out, logits=result, **weights)


if __name__ == "__main__":
    job = json.loads(sys.argv[1])
    for case in job.get("logits", ()):
        logits(**case)
    if "train" in job:
        sys.argv = arguments(job["train"])
        runpy.run_module("maxtext.trainers.pre_train.train", run_name="__main__")
