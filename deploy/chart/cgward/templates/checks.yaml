{{- /* What the schema cannot say. This file renders no object. */ -}}
{{- range list "restartContainerd" "audit" "setAsDefault" "fromHandler" }}
  {{- if and (get $.Values.install .) (not $.Values.install.enabled) }}
    {{- fail (printf "install.%s does nothing without install.enabled; set that too, or neither" .) }}
  {{- end }}
{{- end }}
{{- if and (.Values.nri).enforce (not (.Values.nri).enabled) }}
  {{- fail "nri.enforce does nothing without nri.enabled; set that too, or neither" }}
{{- end }}
{{- if eq .Values.handler .Values.stockHandler }}
  {{- fail (printf "handler and stockHandler are both %q; the chart's own pods need another handler" .Values.handler) }}
{{- end }}

{{- /* A DaemonSet replaces its pods one at a time, but creates those of new nodes all at once. */ -}}
{{- if and (or .Values.install.enabled .Values.repair.enabled (.Values.nri).enforce) (not .Values.rollout.allAtOnce) }}
  {{- $wanted := include "cgward.nodeSelector" . | fromYaml }}
  {{- $live := lookup "apps/v1" "DaemonSet" .Release.Namespace (include "cgward.name" .) }}
  {{- $before := dig "spec" "template" "spec" "nodeSelector" dict $live }}
  {{- $new := 0 }}
  {{- range (lookup "v1" "Node" "" "").items }}
    {{- $labels := .metadata.labels | default dict }}
    {{- $isWanted := deepEqual $labels (merge (deepCopy $wanted) $labels) }}
    {{- $hasPod := and $live (deepEqual $labels (merge (deepCopy $before) $labels)) }}
    {{- if and $isWanted (not $hasPod) }}{{ $new = add1 $new }}{{ end }}
  {{- end }}
  {{- if gt (int $new) 1 }}
    {{- fail (printf "%d nodes would start installing or repairing at once; release with install.enabled, nri.enforce and repair.enabled off first and turn them on with `helm upgrade`, which goes a node at a time, or select one node with nodeSelector, or set rollout.allAtOnce" $new) }}
  {{- end }}
{{- end }}
