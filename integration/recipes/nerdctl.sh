#!/bin/sh
# Builds nerdctl at version $2, statically linked, into the current directory.
set -eu
out=$PWD
module=$(mktemp -d)
trap 'rm -rf "$module"' EXIT
cd "$module"
export CGO_ENABLED=0 GOFLAGS='-mod=mod -trimpath -buildvcs=false'

# nerdctl requires an unpublished module that only its tests import, so an empty one stands in.
unpublished=github.com/containerd/nerdctl/mod/tigron
mkdir empty
echo "module $unpublished" >empty/go.mod
go mod init lab
go mod edit -replace "$unpublished=./empty"
go get "github.com/containerd/nerdctl/v2@$2"
go build -ldflags '-s -w' -o "$out/" github.com/containerd/nerdctl/v2/cmd/nerdctl
