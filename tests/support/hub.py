"""A Llama from the Hub, which a mirror may not carry."""

import pytest

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


def require(name):
    """Skip the test if the Hub's own client cannot get this model."""
    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError

    try:
        snapshot_download(name, allow_patterns=["config.json", "model.safetensors"])
    except (HfHubHTTPError, LocalEntryNotFoundError) as error:
        pytest.skip(f"{name} is not available: {error}")
