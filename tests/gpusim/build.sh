#!/usr/bin/env bash
# Build the simulated GPU into OUT. TORCH_PYTHON is an interpreter that has the CUDA 13 PyTorch
# wheel; given one, also build what PyTorch needs, from the headers that come with it.
set -euo pipefail

if [[ $# -lt 1 || $# -gt 2 ]]; then
    echo "usage: $0 OUT [TORCH_PYTHON]" >&2
    exit 2
fi
torch_python=${2:-}

umask 022 # other users run the result
mkdir -p "$1/old-nvml"
out=$(realpath "$1")
src=$(dirname "$(realpath "$0")")/src
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

# Frame pointers, no inlining and no tail calls: every call is a frame that a probe can see.
cflags=(-std=gnu11 -D_GNU_SOURCE -O1 -g -fPIC -pthread -I "$src"
    -Wall -Wextra -Wno-unused-parameter
    -fno-omit-frame-pointer -fno-inline -fno-optimize-sibling-calls)

if [[ -n $torch_python ]]; then
    site=$("$torch_python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
    if [[ ! -e $site/nvidia/cu13/include/cuda.h ]]; then
        echo "$0: no CUDA 13 headers in $site; install the CUDA 13 PyTorch wheel" >&2
        exit 1
    fi
    # The runtime's headers include crt/*.h, which only triton (a PyTorch dependency) ships.
    cflags+=(-isystem "$site/nvidia/cu13/include" -isystem "$site/triton/backends/nvidia/include")
fi

# declared_functions HEADER PREFIX_PATTERN
declared_functions() {
    echo "#include <$1>" | cc "${cflags[@]}" -E -P - |
        grep -oE '\w+ *\(' | tr -d ' (' | grep -E "^$2" | sort -u
}

# build_stubs PART [HEADER PREFIX_PATTERN ERROR_CODE]
# Compiles $scratch/PART.o. The names in PART/noops.txt succeed. Every other function in HEADER
# gets a weak body that prints its name and fails, so PyTorch links and no gap passes silently.
build_stubs() {
    local part=$1 header=${2:-} pattern=${3:-} error_code=${4:-} name
    local noops=$src/$part/noops.txt
    {
        echo '#include <stdio.h>'
        grep -v '^#' "$noops" | while read -r name; do
            echo "int $name(void) { return 0; }"
        done
        if [[ -n $torch_python && -n $header ]]; then
            declared_functions "$header" "$pattern" | grep -vxFf "$noops" | while read -r name; do
                echo "__attribute__((weak)) int $name(void) {"
                echo "    fputs(\"gpusim: unimplemented $name\\n\", stderr);"
                echo "    return $error_code;"
                echo "}"
            done
        fi
    } | cc -fPIC -x c -c - -o "$scratch/$part.o"
}

# link_library PATH_IN_OUT INPUT...
link_library() {
    cc "${cflags[@]}" -shared -Wl,-z,defs -Wl,-soname,"${1##*/}" -o "$out/$1" "${@:2}"
}

# Hidden, so that each library in a process has a private copy of the core and its state.
core=$scratch/core
mkdir "$core"
(cd "$core" && cc "${cflags[@]}" -fvisibility=hidden -c "$src"/core/*.c)

build_stubs driver cuda.h 'cu[A-Z]' 801
link_library libcuda.so.1 "$src"/driver/*.c "$scratch/driver.o" "$core"/*.o
link_library libamdhip64.so.6 "$src"/hip/*.c "$core"/*.o

build_stubs nvml
old_nvml=("$src"/nvml/{device,mig,usage}.c "$scratch/nvml.o" "$core"/{ledger,lock,machine}.o)
link_library old-nvml/libnvidia-ml.so.1 "${old_nvml[@]}"
link_library libnvidia-ml.so.1 "${old_nvml[@]}" "$src/nvml/recent.c"

# The launcher preloads these if they exist, so none may be left from an earlier build.
rm -f "$out/libcudart.so.13" "$out/libgpusim_blas.so"
if [[ -n $torch_python ]]; then
    build_stubs blas cublasLt.h 'cublas[A-Z]' 15
    link_library libgpusim_blas.so "$src/blas/blas.c" "$scratch/blas.o"

    # PyTorch imports versioned names, such as cudaMalloc@libcudart.so.13.
    build_stubs runtime cuda_runtime_api.h '(__)?cuda[A-Z]' 801
    link_library libcudart.so.13 "$src"/runtime/*.c "$scratch/runtime.o" "$core/lock.o" \
        "$out/libcuda.so.1" -ldl -Wl,--default-symver -Wl,-rpath,\$ORIGIN
fi

install -m 755 "$src/../gpusim" "$out/gpusim"
