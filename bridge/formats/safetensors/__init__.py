"""safetensors: one file, or Hugging Face's shards with an index."""

NAME = "safetensors"
SUFFIX = ".safetensors"
INDEX = "model.safetensors.index.json"
METADATA = "__metadata__"  # the header's entry of free text, which bridge.json's notes carry under the same name
COPIED = "copied"  # in bridge.json's notes: the checksum of each file that was copied from `like` or the source
MOST_HEADER_BYTES = 10**8  # the stock reader's limit
