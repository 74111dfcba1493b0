#!/bin/sh
# Builds the lab's second NRI plugin on version $2 of containerd's library, into the current directory.
set -eu
out=$PWD
module=$(mktemp -d)
trap 'rm -rf "$module"' EXIT
cp "$(dirname "$0")/../guest/nri-neighbour.go" "$module/main.go"
cd "$module"
go mod init lab
export CGO_ENABLED=0 GOFLAGS='-mod=mod -trimpath -buildvcs=false'
go get "github.com/containerd/nri@$2"
go build -tags nri_no_wasm -ldflags '-s -w' -o "$out/$1" .
