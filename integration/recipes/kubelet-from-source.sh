#!/bin/sh
# Builds the kubelet at version $2, statically linked, into the current directory.
set -eu
out=$PWD
module=$(mktemp -d)
trap 'rm -rf "$module"' EXIT
cd "$module"
go mod init lab
export CGO_ENABLED=0 GOFLAGS='-mod=mod -trimpath -buildvcs=false'

# Kubernetes takes its libraries from its own tree. Each is also published, as v0.N for v1.N.
kubernetes=k8s.io/kubernetes@$2
go mod edit -json "$(go list -m -f '{{.GoMod}}' "$kubernetes")" | jq -r '.Replace[].Old.Path' |
    while read -r library; do go mod edit -replace "$library=$library@v0.${2#v1.}"; done
go mod edit -require "$kubernetes"
go build -ldflags "-s -w -X k8s.io/component-base/version.gitVersion=$2" -o "$out/" k8s.io/kubernetes/cmd/kubelet
