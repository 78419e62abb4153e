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
avx512=("${avx2[@]}" -mavx512{f,bw,dq,vl})
vnni=("${avx512[@]}" -mavx512vnni)
rest=(csrc/cpu/team.cpp csrc/cpu/variants.cpp tests/native/exercise.cpp)

sanitized() {
    # With the stack protector, which is Ubuntu's default, g++ misaligns 64-byte vectors in AddressSanitizer's frames.
    local compile=(g++ "${flags[@]}" -g1 -fno-stack-protector "-fsanitize=$1")
    "${compile[@]}" "${avx2[@]}" -DWARPNET_VARIANT=avx2 -c csrc/cpu/kernels.cpp -o $out/avx2.o &
    "${compile[@]}" "${avx512[@]}" -DWARPNET_VARIANT=avx512 -c csrc/cpu/kernels.cpp -o $out/avx512.o
    wait $!
    "${compile[@]}" "${vnni[@]}" -DWARPNET_VARIANT=avx512_vnni -c csrc/cpu/kernels.cpp -o $out/vnni.o &
    "${compile[@]}" "${vnni[@]}" -DWARPNET_AMX -DWARPNET_VARIANT=amx -c csrc/cpu/kernels.cpp -o $out/amx.o
    wait $!
    "${compile[@]}" "${rest[@]}" $out/{avx2,avx512,vnni,amx}.o -o "$out/$1"
}

echo "AddressSanitizer"
sanitized address
# The leak check needs ptrace, which containers may deny.
ASAN_OPTIONS=detect_leaks=0:detect_stack_use_after_return=1 $out/address write $out/results

echo "ThreadSanitizer"
sanitized thread
$out/thread compare $out/results

if command -v aarch64-linux-gnu-g++ >/dev/null && command -v qemu-aarch64 >/dev/null; then
    echo "qemu"
    cross=(aarch64-linux-gnu-g++ "${flags[@]}" -O2)
    "${cross[@]}" -march=armv8.2-a+dotprod -DWARPNET_VARIANT=neon_dotprod -c csrc/cpu/kernels.cpp -o $out/dotprod.o
    "${cross[@]}" -static -DWARPNET_VARIANT=neon csrc/cpu/kernels.cpp "${rest[@]}" $out/dotprod.o -o $out/neon
    qemu-aarch64 -cpu max $out/neon compare $out/results
else
    echo "NEON is not checked: install g++-aarch64-linux-gnu and qemu-user"
fi
