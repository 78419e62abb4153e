#!/usr/bin/env bash
# Runs exercise.cpp on an x86-64 host: under AddressSanitizer, under ThreadSanitizer, and for NEON under qemu.
set -euo pipefail
cd "$(dirname "$0")/../.."
if [ "$(uname -m)" != x86_64 ]; then
    echo "These checks need an x86-64 host: skipped"
    exit
fi
out=build/cpu-check
mkdir -p $out
flags=(-std=c++17 -O1 -Icsrc -fno-math-errno -pthread)
avx2=(-mavx2 -mfma -mf16c)
rest=(csrc/cpu/team.cpp csrc/cpu/variants.cpp tests/native/exercise.cpp)

sanitized() {
    local compile=(g++ "${flags[@]}" -g1 "-fsanitize=$1")
    "${compile[@]}" "${avx2[@]}" -DWARPNET_VARIANT=avx2 -c csrc/cpu/kernels.cpp -o $out/avx2.o &
    "${compile[@]}" "${avx2[@]}" -mavx512{f,bw,dq,vl} -DWARPNET_VARIANT=avx512 -c csrc/cpu/kernels.cpp -o $out/avx512.o
    wait $!
    "${compile[@]}" "${rest[@]}" $out/avx2.o $out/avx512.o -o "$out/$1"
}

echo "AddressSanitizer"
sanitized address
ASAN_OPTIONS=detect_leaks=0 $out/address write $out/results # the leak check needs ptrace, which containers may deny

echo "ThreadSanitizer"
sanitized thread
$out/thread compare $out/results

if command -v aarch64-linux-gnu-g++ >/dev/null && command -v qemu-aarch64 >/dev/null; then
    echo "qemu"
    aarch64-linux-gnu-g++ "${flags[@]}" -O2 -static -DWARPNET_VARIANT=neon csrc/cpu/kernels.cpp "${rest[@]}" -o $out/neon
    qemu-aarch64 $out/neon compare $out/results
else
    echo "NEON is not checked: install g++-aarch64-linux-gnu and qemu-user"
fi
