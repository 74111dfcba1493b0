#!/bin/sh
# Packs the kubectl plugin, with the manifest that krew installs it by: krew.sh VERSION OUTPUT_DIR.
# RELEASE_URL is where the archive will be published.
set -eu
[ $# = 2 ] || { echo 'krew.sh: the arguments are: VERSION OUTPUT_DIR' >&2 && exit 64; }
source=$(dirname -- "$0")/..
name=cgward-$1-kubectl.tar.gz

tar --create --gzip --owner 0 --group 0 --numeric-owner --mtime "@${SOURCE_DATE_EPOCH:-0}" \
    --file "$2/$name" --directory "$source" LICENSE --directory deploy kubectl-cgward
sum=$(sha256sum <"$2/$name")
cat >"$2/cgward.yaml" <<YAML
apiVersion: krew.googlecontainertools.github.com/v1alpha2
kind: Plugin
metadata:
  name: cgward
spec:
  version: v$1
  shortDescription: Say which limit killed or throttled a pod
  description: Runs cgward's tree, why and drift on a pod's node.
  caveats: The cgward Helm chart must be installed in the cluster.
  platforms:
    - selector:
        matchExpressions:
          - {key: os, operator: In, values: [linux, darwin]}
      uri: "${RELEASE_URL:+$RELEASE_URL/}$name"
      sha256: "${sum%% *}"
      bin: kubectl-cgward
YAML
