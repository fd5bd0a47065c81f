# shellcheck shell=bash
# shellcheck disable=SC2034 # The scripts that source this file use the variables.
# What the scripts for the image and the package need to know about amd64 and arm64.

die() { echo "error: $*" >&2; exit 2; }

case $(uname -m) in
x86_64) native=amd64 ;;
aarch64) native=arm64 ;;
*) native=$(dpkg --print-architecture || uname -m) ;;
esac

# architecture_of PROGRAM [EXPECTED]: prints Debian's name for the architecture, which is also OCI's.
architecture_of() {
    local found
    case $(LC_ALL=C readelf --file-header "$1") in
    *X86-64*) found=amd64 ;;
    *AArch64*) found=arm64 ;;
    *) die "$1 is for neither amd64 nor arm64" ;;
    esac
    [[ $found == "${2:-$found}" ]] || die "$1 is for $found, and --architecture says $2"
    echo "$found"
}

# The kernel's and the compilers' name for an architecture.
processor_of() {
    case $1 in
    amd64) echo x86_64 ;;
    arm64) echo aarch64 ;;
    *) die "the architecture must be amd64 or arm64, not '$1'" ;;
    esac
}

# build_for ARCHITECTURE: sets `target_flags` for Cargo, and `target` to the directory that has its profiles.
build_for() {
    target_flags=() target=$(realpath -m "${CARGO_TARGET_DIR:-target}")
    [[ $1 != "$native" ]] || return 0

    local processor triple compiler
    processor=$(processor_of "$1") || exit
    triple=$processor-unknown-linux-gnu compiler=$processor-linux-gnu-gcc
    [[ -d $(rustc --print target-libdir --target "$triple") ]] ||
        die "Rust has no standard library for $1. Run: rustup target add $triple"
    command -v "$compiler" >/dev/null || die "$compiler is missing. Run: apt-get install crossbuild-essential-$1"
    target_flags=(--target "$triple" --config "target.$triple.linker = '$compiler'") target+=/$triple
}
