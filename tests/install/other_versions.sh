#!/usr/bin/env bash
# Runs the tests on the older releases that Ascend hosts have, each in a new environment under build/.
# They share the native libraries of `make build`. Arguments replace the default choice of tests.
set -euo pipefail
cd "$(dirname "$0")/../.."
[ $# -gt 0 ] || set -- tests/ops tests/patching tests/npu

# torch_npu, then the rest. The second line is MindSpeed-MM's. An older Dynamo cannot trace packaging 26.
RELEASES=(
    "2.6.0.post5 torch==2.6.0 diffusers==0.33.1 transformers==4.57.0 peft==0.17.1 packaging<26"
    "2.7.1.post4 torch==2.7.1 diffusers==0.35.1 transformers==4.57.0 peft==0.17.1 packaging<26"
    "2.9.0.post6 torch==2.9.0 diffusers==0.43.0 transformers==5.27.1 peft==0.22.0"
)

failed=()
environment=$PWD/build/other-version
for release in "${RELEASES[@]}"; do
    read -r torch_npu packages <<<"$release"
    python -m venv --clear "$environment"
    cp cmake/no_npu_autoload.pth "$environment"/lib/python*/site-packages
    # The older torchair imports pkg_resources, which setuptools has dropped.
    "$environment/bin/pip" install --quiet $packages \
        cmake datasets expecttest hypothesis kernels matplotlib numpy onnx onnxscript protobuf pytest 'setuptools<81'
    # On x86-64 it asks for torch's +cpu build, which PyPI does not have.
    "$environment/bin/pip" install --quiet --no-deps "torch-npu==$torch_npu"
    PATH=$environment/bin:$PATH PYTHONPATH=$PWD/python python -m pytest -q "$@" || failed+=("$torch_npu")
done
rm -rf "$environment"
[ ${#failed[@]} = 0 ] || { echo "failed with torch_npu ${failed[*]}" >&2; exit 1; }
