{{- /* What the schema cannot say. This file renders no object. */ -}}
{{- range list "restartContainerd" "audit" "setAsDefault" "fromHandler" "remove" }}
  {{- if and (get $.Values.install .) (not $.Values.install.enabled) }}
    {{- fail (printf "install.%s does nothing without install.enabled; set that too, or neither" .) }}
  {{- end }}
{{- end }}
{{- if and .Values.nri.enforce (not .Values.nri.enabled) }}
  {{- fail "nri.enforce does nothing without nri.enabled; set that too, or neither" }}
{{- end }}
{{- if eq .Values.handler .Values.stockHandler }}
  {{- fail (printf "handler and stockHandler are both %q; the chart's own pods need another handler" .Values.handler) }}
{{- end }}

{{- /*
A DaemonSet replaces its available pods one at a time. It replaces the others, and creates those of
new nodes, all at once.
*/ -}}
{{- if and (or .Values.install.enabled .Values.repair.enabled .Values.nri.enforce) (not .Values.rollout.allAtOnce) }}
  {{- $wanted := include "cgward.nodeSelector" . | fromYaml }}
  {{- if not (include "cgward.seesCluster" .) }}
    {{- if not (hasKey $wanted "kubernetes.io/hostname") }}
      {{- fail "rendered without a cluster, the chart cannot tell whether every node would start installing or repairing at once; use `helm install` and `helm upgrade`, or select one node by kubernetes.io/hostname, or apply it with install.enabled, nri.enforce and repair.enabled off, wait for that rollout, and only then set rollout.allAtOnce with them" }}
    {{- end }}
  {{- else }}
    {{- $live := lookup "apps/v1" "DaemonSet" .Release.Namespace (include "cgward.name" .) }}
    {{- $pod := dig "spec" "template" "spec" dict $live }}
    {{- $new := 0 }}
    {{- $down := 0 }}
    {{- range (lookup "v1" "Node" "" "").items }}
      {{- $labels := .metadata.labels | default dict }}
      {{- $isWanted := deepEqual $labels (merge (deepCopy $wanted) $labels) }}
      {{- $hasPod := and $live (deepEqual $labels (merge (deepCopy (dig "nodeSelector" dict $pod)) $labels)) }}
      {{- if and $isWanted (not $hasPod) }}{{ $new = add1 $new }}{{ end }}
      {{- range dig "status" "conditions" list . }}
        {{- if and $hasPod (eq .type "Ready") (ne .status "True") }}{{ $down = add1 $down }}{{ end }}
      {{- end }}
    {{- end }}
    {{- if gt (int $new) 1 }}
      {{- fail (printf "%d nodes would start installing or repairing at once; release with install.enabled, nri.enforce and repair.enabled off first and turn them on with `helm upgrade`, which goes a node at a time, or select one node with nodeSelector, or set rollout.allAtOnce" $new) }}
    {{- end }}

    {{- /* An upgrade that asks nothing new of the nodes may be the one that mends their pods. */}}
    {{- $before := list }}
    {{- range concat (dig "initContainers" list $pod) (dig "containers" list $pod) }}
      {{- $before = concat $before (.args | default list) }}
    {{- end }}
    {{- $asked := list }}
    {{- if .Values.install.enabled }}
      {{- $asked = (include "cgward.setup" (dict "root" . "removes" .Values.install.remove) | fromYaml).args }}
    {{- end }}
    {{- if .Values.repair.enabled }}{{ $asked = append $asked "--repair" }}{{ end }}
    {{- if .Values.nri.enforce }}{{ $asked = append $asked "--nri-enforce" }}{{ end }}
    {{- $isNew := false }}
    {{- range $asked }}{{ if not (has . $before) }}{{ $isNew = true }}{{ end }}{{ end }}
    {{- $together := add $new (sub (dig "status" "numberUnavailable" 0 $live) $down) }}
    {{- if and $isNew (gt (int $together) 1) }}
      {{- fail (printf "%d nodes have no available pod of this release, and would start installing or repairing at once; wait for `kubectl -n %s rollout status daemonset/%s`, or set rollout.allAtOnce" $together .Release.Namespace (include "cgward.name" .)) }}
    {{- end }}
  {{- end }}
{{- end }}
