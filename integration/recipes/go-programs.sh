#!/bin/sh
# Builds the Go programs $1 at version $2, statically linked, into the current directory.
set -eu
out=$PWD
module=$(mktemp -d)
trap 'rm -rf "$module"' EXIT
cd "$module"
go mod init lab
export CGO_ENABLED=0 GOFLAGS='-mod=mod -trimpath -buildvcs=false'

cri_tools=sigs.k8s.io/cri-tools
containerd=github.com/containerd/containerd/v2
runc=github.com/opencontainers/runc

case $1 in
crictl)
    go get "$cri_tools@$2"
    go build -ldflags '-s -w' -o "$out/crictl" "$cri_tools/cmd/crictl"
    ;;
critest)
    go get "$cri_tools@$2"
    go test -c -vet=off -ldflags '-s -w' -o "$out/critest" "$cri_tools/cmd/critest"
    go build -ldflags '-s -w' -o "$out/ginkgo" github.com/onsi/ginkgo/v2/ginkgo
    ;;
containerd*)
    go get "$containerd@$2"
    go build -ldflags '-s -w' -o "$out/" "$containerd/cmd/containerd" "$containerd/cmd/ctr"
    # The tag is the one that containerd's releases give their shim.
    go build -tags no_grpc -ldflags '-s -w' -o "$out/" "$containerd/cmd/containerd-shim-runc-v2"
    ;;
runc*)
    go get "$runc@$2"
    CGO_ENABLED=1 go build -tags 'seccomp netgo osusergo' \
        -ldflags '-s -w -linkmode external -extldflags -static' -o "$out/runc" "$runc"
    ;;
esac
