#!/bin/sh
# Builds containerd's own test suites at version $2, and the wrapper of runc that two of the tests
# run, into the current directory.
set -eu
out=$PWD
module=$(mktemp -d)
trap 'rm -rf "$module"' EXIT
cd "$module"
go mod init lab
export CGO_ENABLED=0 GOFLAGS='-mod=mod -trimpath -buildvcs=false'

containerd=github.com/containerd/containerd/v2
go get "$containerd@$2"
go test -c -vet=off -ldflags '-s -w' -o "$out/client.test" "$containerd/integration/client"
go test -c -vet=off -ldflags '-s -w' -o "$out/cri.test" "$containerd/integration"
go build -ldflags '-s -w' -o "$out/" "$containerd/integration/failpoint/cmd/runc-fp"
