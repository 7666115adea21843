#!/usr/bin/env bash
# Builds all native code with AddressSanitizer and UBSan, in a copy of the sources, and runs pytest there.
# Arguments replace the default choice of tests.
set -euo pipefail
cd "$(dirname "$0")/../.."

copy=$PWD/build/sanitized
mkdir -p "$copy"
# The build globs its sources, so a file that has been deleted must not linger. The objects stay.
find "$copy" -mindepth 1 -maxdepth 1 ! -name build -exec rm -rf {} +
cp -a CMakeLists.txt LICENSE README.md pyproject.toml setup.py cmake op_* python sim tests "$copy"
cd "$copy"

# Optimising instrumented kernels takes minutes, and nearly all of the run time is the simulator's.
cat > compile <<LAUNCHER
#!/bin/sh
unset LD_PRELOAD
case \$PWD in */build/host/sim*) ;; *) set -- "\$@" -O0 ;; esac
exec ${CMAKE_CXX_COMPILER_LAUNCHER:-} "\$@"
LAUNCHER
chmod +x compile

compiler=${CXX:-g++}
export PYTHONPATH=$copy/python
# Python and torch leave memory allocated at exit; test_leaks.py looks for leaks instead.
export ASAN_OPTIONS=detect_leaks=0 UBSAN_OPTIONS=print_stacktrace=1
# Python is not built with the sanitizer, whose runtime must load first and find __cxa_throw as it does.
# The build needs this too: its generators load the stand-in runtime.
LD_PRELOAD="$("$compiler" -print-file-name=libasan.so) $("$compiler" -print-file-name=libstdc++.so)"
export LD_PRELOAD
CXXFLAGS="-fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all -g1 -D_GLIBCXX_ASSERTIONS" \
    CMAKE_CXX_COMPILER_LAUNCHER=$copy/compile env -u ASCEND_HOME_PATH python setup.py --quiet build_ext --inplace

if [ $# = 0 ]; then
    set -- tests/stress/test_{aclnn_misuse,random_calls,random_plans,concurrency}.py \
        tests/ops/test_{ada_,}layer_norm.py tests/tiling tests/softmax/test_softmax_kernel.py tests/batch_norm
fi
exec python -m pytest -q --capture=sys "$@"
