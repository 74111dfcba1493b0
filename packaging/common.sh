# shellcheck shell=sh disable=SC2034 # the scripts that read this use the variables
# Shared by the packaging scripts, which all take: BINARY_DIR ARCH OUTPUT_DIR.
set -eu
umask 022

fail() {
    echo "$(basename "$0"): $1" >&2
    exit "${2:-1}"
}

[ $# = 3 ] || fail 'the arguments are: BINARY_DIR amd64|arm64 OUTPUT_DIR' 64
binaries=$1 arch=$2
case $arch in
amd64) cpu=x86_64 machine=62 ;;
arm64) cpu=aarch64 machine=183 ;;
*) fail "the architecture is '$arch'; give amd64 or arm64" 64 ;;
esac
programs='cgward containerd-shim-cgward-v2'
for program in $programs; do
    file=$binaries/$program
    [ -f "$file" ] || fail "$file is missing; build both programs first"
    [ "$(od -An -tu2 -j18 -N2 -- "$file" | tr -d ' ')" = $machine ] || fail "$file is not for $arch"
    # The packages depend on no C library.
    if head -c 4096 -- "$file" | grep -aq '/ld-\(linux\|musl\)'; then
        fail "$file is linked dynamically; build for $cpu-unknown-linux-musl"
    fi
done

source=$(realpath -- "$(dirname -- "$0")/..")
version=$(sed -n 's/^version = "\(.*\)"$/\1/p' "$source/Cargo.toml")
summary='containerd shim and node tool that keep cgroup limits as asked'
# With one time for every file, the same programs give the same packages.
: "${SOURCE_DATE_EPOCH:=$(git -C "$source" log -1 --format=%ct 2>/dev/null || date +%s)}"
export SOURCE_DATE_EPOCH

mkdir -p -- "$3"
output=$(realpath -- "$3")
# Beside the output, so that each file appears by a rename.
work=$(mktemp -d "$output/.work.XXXXXX")
trap 'rm -rf -- "$work"' EXIT
trap 'exit 1' HUP INT TERM

# Fills a prefix, such as ROOT/usr, with what every package holds.
stage() {
    mkdir -p "$1/bin" "$1/lib/systemd/system" "$1/share/cgward" "$1/share/doc/cgward"
    for program in $programs; do
        install -m 755 -- "$binaries/$program" "$1/bin/"
    done
    # CGWARD names a build that runs on this machine, for packaging another architecture.
    "${CGWARD:-$1/bin/cgward}" manuals "$1/share"
    install -m 644 "$source/packaging/containerd-shim-cgward-v2.1" "$1/share/man/man1/"
    gzip -9 --no-name "$1"/share/man/man1/*
    install -m 644 "$source/deploy/cgward-agent.service" "$1/lib/systemd/system/"
    install -m 644 "$source/deploy/runtimeclass.yaml" "$source/deploy/grafana-dashboard.json" "$1/share/cgward/"
    install -m 755 "$source/deploy/kubectl-cgward" "$1/share/cgward/"
    install -m 644 "$source/LICENSE" "$source"/docs/*.md "$1/share/doc/cgward/"
}

# Prints a package's script: the functions of hooks.sh, then one line that calls them.
hook() {
    cat "$source/packaging/hooks.sh"
    printf '\n%s\n' "$1"
}
