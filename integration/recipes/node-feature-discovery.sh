#!/bin/sh
# Builds Node Feature Discovery's worker and master at version $2, and copies its CRDs beside them.
set -eu
out=$PWD
module=$(mktemp -d)
trap 'rm -rf "$module"' EXIT
cd "$module"
go mod init lab
export CGO_ENABLED=0 GOFLAGS='-mod=mod -trimpath -buildvcs=false'

# It depends on Kubernetes itself, whose libraries it pins by replacing them. Its API is a module of its own.
nfd=sigs.k8s.io/node-feature-discovery
go mod edit -json "$(go list -m -f '{{.GoMod}}' "$nfd@$2")" |
    jq -r --arg version "$2" '.Replace[] | "\(.Old.Path)=\(.Old.Path)@\(.New.Version // $version)"' |
    while read -r replacement; do go mod edit -replace "$replacement"; done
go mod edit -require "$nfd@$2"
go build -ldflags '-s -w' -o "$out/" $nfd/cmd/nfd-worker $nfd/cmd/nfd-master
install -m 644 "$(go list -m -f '{{.Dir}}' $nfd)/deployment/base/nfd-crds/nfd-api-crds.yaml" "$out/crds.yaml"
