#!/usr/bin/env bash
# Makes an environment, in the folder given, in which vLLM can build and load models without a GPU.
# It is apart from the project's because vLLM needs an older transformers.
set -euo pipefail
folder=${1:?usage: $0 FOLDER}
pip=("$folder/bin/pip" install --quiet --no-compile)

python3 -m venv "$folder"
"${pip[@]}" torch==2.13.0 transformers==5.25.0 compressed-tensors==0.20.1 triton \
  aiohttp blake3 cachetools cbor2 cloudpickle einops fastapi ijson jsonschema llguidance \
  mistral_common msgspec openai orjson oss-harmony partial-json-parser pillow prometheus_client \
  protobuf psutil py-cpuinfo pybase64 pydantic python-json-logger pyzmq requests sentencepiece \
  tiktoken uvloop
# Its other requirements serve kernels, media and servers, for which stand_ins.py stands in.
"${pip[@]}" --no-deps vllm==0.35.0
find "$folder"/lib/python3*/site-packages/vllm -name '*.so' -delete
