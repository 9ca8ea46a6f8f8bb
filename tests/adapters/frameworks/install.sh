#!/usr/bin/env bash
# Usage: install.sh VENV
# Makes a venv for the checks beside this script: verl, vLLM, OpenRLHF and SkyRL without their GPU libraries, and
# what their placement code imports. To avoid torch's CUDA build, make the venv first and install a CPU build in it.
set -euo pipefail
venv=${1:?give a folder for the venv}
"${PYTHON:-python3}" -m venv "$venv"
pip=("$venv/bin/pip" install --quiet)

"${pip[@]}" --editable "$(dirname "$0")/../../.." pytest pytest-timeout 'ray[default]' torch==2.13.0 \
    blake3 cachetools cbor2 cloudpickle codetiming datasets einops fastapi httpx hydra-core jaxtyping lark llguidance \
    loguru openai openai-harmony outlines_core pandas partial-json-parser peft pillow psutil py-cpuinfo pybase64 \
    pylatexenc pyzmq msgspec sentencepiece skyrl-gym tensordict tiktoken torchdata transformers uvloop wandb
"${pip[@]}" --no-deps --ignore-requires-python verl==0.9.1 vllm==0.35.0 openrlhf==0.11.2 skyrl==0.3.0
