#!/bin/sh
# Builds the part $1 of Kubernetes at version $2, statically linked, into the current directory.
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

version=k8s.io/component-base/version
flags="-s -w -X $version.gitVersion=$2 -X $version.gitMajor=1 -X $version.gitMinor=$(echo "$2" | cut -d . -f 2)"
case $1 in
kubelet) programs=kubelet ;;
control-plane)
    programs='kube-apiserver kube-controller-manager kube-scheduler kubectl'
    # The release that Kubernetes' own tests use.
    go build -ldflags '-s -w' -o "$out/etcd" go.etcd.io/etcd/server/v3
    ;;
esac
for program in $programs; do
    go build -ldflags "$flags" -o "$out/" "k8s.io/kubernetes/cmd/$program"
done
