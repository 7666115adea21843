#!/usr/bin/env bash
# Builds all native code with AddressSanitizer and UBSan, in a copy of the sources, and runs pytest there.
# Arguments replace the default choice of tests.
set -euo pipefail
cd "$(dirname "$0")/../.."

copy=$PWD/build/sanitized
mkdir -p "$copy"
rm -rf "$copy/python" "$copy/tests"
cp -a CMakeLists.txt LICENSE README.md pyproject.toml setup.py cmake op_* python sim tests "$copy"
cd "$copy"

compiler=${CXX:-g++}
export PYTHONPATH=$copy/python
# Python and torch leave memory allocated at exit; test_leaks.py looks for leaks instead.
# The build's generators load the operators into a Python that has not preloaded the sanitizer.
export ASAN_OPTIONS=detect_leaks=0:verify_asan_link_order=0 UBSAN_OPTIONS=print_stacktrace=1
CXXFLAGS="-fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all -g1 -D_GLIBCXX_ASSERTIONS" \
    env -u ASCEND_HOME_PATH python setup.py --quiet build_ext --inplace

if [ $# = 0 ]; then
    set -- tests/stress/test_{aclnn_misuse,random_calls,random_plans,concurrency}.py \
        tests/ops/test_{ada_,}layer_norm.py tests/tiling tests/softmax/test_softmax_kernel.py tests/batch_norm
fi
# Python is not built with the sanitizer, whose runtime must load first and find __cxa_throw as it does.
LD_PRELOAD="$("$compiler" -print-file-name=libasan.so) $("$compiler" -print-file-name=libstdc++.so)" \
    exec python -m pytest -q --capture=sys "$@"
