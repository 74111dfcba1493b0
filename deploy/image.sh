#!/bin/sh
# Packs the three static programs into the chart's OCI image, with no container engine.
# The same programs give the same bytes. `ctr images import`, skopeo and `docker load` read it.
set -eu

fail() {
    echo "image.sh: $1" >&2
    exit "${2:-1}"
}

[ $# = 3 ] || fail 'usage: image.sh BINARY_DIR amd64|arm64 OUTPUT_TAR' 64
binaries=$1 arch=$2 output=$3
case $arch in
amd64) machine=62 ;;
arm64) machine=183 ;;
*) fail "the architecture is '$arch'; give amd64 or arm64" 64 ;;
esac
if [ -d "$output" ] || [ ! -d "$(dirname -- "$output")" ]; then
    fail "cannot write $output; name a file in a directory that exists" 64
fi
version=$(sed -n 's/^appVersion: "\(.*\)"$/\1/p' "$(dirname -- "$0")/chart/cgward/Chart.yaml")
name=localhost/cgward:$version

# Beside the output, so that the last step is a rename.
work=$(mktemp -d -- "$output.XXXXXX")
trap 'rm -rf -- "$work"' EXIT
trap 'exit 1' HUP INT TERM
work=$(realpath -- "$work")
mkdir -p "$work/root/usr/local/bin" "$work/image/blobs/sha256"

for program in cgward containerd-shim-cgward-v2 cgward-publisher; do
    file=$binaries/$program
    [ -f "$file" ] || fail "$file is missing; \`make dist\` builds all three programs"
    [ "$(od -An -tu2 -j18 -N2 -- "$file" 2>/dev/null | tr -d ' ')" = $machine ] ||
        fail "$file is not a program for $arch"
    # The name of a dynamic loader follows the program headers.
    if head -c 4096 -- "$file" | grep -aq '/ld-\(linux\|musl\)'; then
        fail "$file is linked dynamically, and the image has no libraries; build for a musl target"
    fi
    install -m 755 -- "$file" "$work/root/usr/local/bin/"
done

pack() { # DIRECTORY MEMBER...
    directory=$1
    shift
    tar --create --directory "$directory" --format ustar --sort name --owner 0 --group 0 \
        --numeric-owner --mode u=rwX,go=rX --mtime "@${SOURCE_DATE_EPOCH:-0}" "$@"
}
digest() { sha256sum <"$work/$1" | cut -d' ' -f1; }
# Stores a file as a blob, and prints the fields of its descriptor.
blob() { # FILE TYPE
    cp "$work/$1" "$work/image/blobs/sha256/$(digest "$1")"
    printf '"mediaType":"application/vnd.oci.image.%s","digest":"sha256:%s","size":%s' \
        "$2" "$(digest "$1")" "$(wc -c <"$work/$1")"
}

pack "$work/root" usr >"$work/layer"
gzip --no-name --keep "$work/layer"
layer=$(blob layer.gz layer.v1.tar+gzip)

cat >"$work/config" <<JSON
{"architecture":"$arch","os":"linux",
 "config":{"Entrypoint":["/usr/local/bin/cgward"],
  "Env":["PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin","CGWARD_IMAGE=1"],
  "Labels":{"org.opencontainers.image.title":"cgward","org.opencontainers.image.version":"$version",
   "org.opencontainers.image.licenses":"Apache-2.0"}},
 "rootfs":{"type":"layers","diff_ids":["sha256:$(digest layer)"]}}
JSON
config=$(blob config config.v1+json)

cat >"$work/manifest" <<JSON
{"schemaVersion":2,"mediaType":"application/vnd.oci.image.manifest.v1+json",
 "config":{$config},"layers":[{$layer}]}
JSON
manifest=$(blob manifest manifest.v1+json)

cat >"$work/image/index.json" <<JSON
{"schemaVersion":2,"mediaType":"application/vnd.oci.image.index.v1+json",
 "manifests":[{$manifest,"platform":{"architecture":"$arch","os":"linux"},
  "annotations":{"io.containerd.image.name":"$name","org.opencontainers.image.ref.name":"$version"}}]}
JSON
cat >"$work/image/manifest.json" <<JSON
[{"Config":"blobs/sha256/$(digest config)","RepoTags":["$name"],"Layers":["blobs/sha256/$(digest layer.gz)"]}]
JSON
echo '{"imageLayoutVersion":"1.0.0"}' >"$work/image/oci-layout"

pack "$work/image" blobs index.json manifest.json oci-layout >"$work/image.tar"
mv -- "$work/image.tar" "$output"
