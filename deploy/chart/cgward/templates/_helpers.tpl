{{- define "cgward.name" -}}
{{- $name := contains "cgward" .Release.Name | ternary .Release.Name (print .Release.Name "-cgward") -}}
{{- $name | trunc 52 | trimSuffix "-" -}}
{{- end }}

{{- define "cgward.selector" -}}
app.kubernetes.io/name: cgward
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "cgward.labels" -}}
{{ include "cgward.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{- define "cgward.nodeSelector" -}}
{{ merge (dict "kubernetes.io/os" "linux") .Values.nodeSelector | toYaml }}
{{- end }}

{{/*
The RuntimeClass of the chart's own pods, or nothing where they can use each node's default handler.
A class's handler cannot be changed, so another handler gets another name.
*/}}
{{- define "cgward.stockClass" -}}
{{- if ne .Values.stockHandler "runc" -}}
{{ include "cgward.name" . }}-on-{{ .Values.stockHandler }}
{{- else if .Values.install.setAsDefault -}}
{{ include "cgward.name" . }}-on-runc
{{- end }}
{{- end }}

{{/* What the agent's pods and the hook's have in common. */}}
{{- define "cgward.pod" -}}
enableServiceLinks: false
{{- with include "cgward.stockClass" . }}
runtimeClassName: {{ . }}
{{- end }}
tolerations: {{ toJson .Values.tolerations }}
imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
{{- with .Values.priorityClassName }}
priorityClassName: {{ quote . }}
{{- end }}
{{- end }}

{{- define "cgward.hasAppArmorField" -}}
{{- if semverCompare ">=1.30.0-0" .Capabilities.KubeVersion.Version }}true{{ end }}
{{- end }}

{{- define "cgward.image" -}}
image: {{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
{{- end }}

{{/* The pod shares the node's processes, so this is a user that no usual image or service has. */}}
{{- define "cgward.publisherUser" -}}59643{{- end }}

{{/* A container that runs cgward on the node. Takes the root context, a name and the arguments. */}}
{{- define "cgward.container" -}}
{{- $values := .root.Values -}}
name: {{ .name }}
{{ include "cgward.image" .root }}
args: {{ prepend .args "on-host" | toJson }}
terminationMessagePolicy: FallbackToLogsOnError
resources: {{ toJson $values.agent.resources }}
securityContext:
  runAsUser: 0
  readOnlyRootFilesystem: true
  {{- if $values.privileged }}
  privileged: true
  {{- else }}
  capabilities:
    drop: [ALL]
    add: [SYS_ADMIN, SYS_CHROOT, SYS_PTRACE, SYSLOG, NET_ADMIN, DAC_OVERRIDE, CHOWN, FOWNER]
  seccompProfile: {type: Unconfined}
  seLinuxOptions: {type: spc_t}
  {{- if include "cgward.hasAppArmorField" .root }}
  appArmorProfile: {type: Unconfined}
  {{- end }}
  {{- end }}
{{- end }}

{{/* The init container that runs `install`, or `uninstall`. Takes the root context, whether it removes, and perhaps a handler. */}}
{{- define "cgward.setup" -}}
{{- $values := .root.Values -}}
{{- $args := list (print "--copy-to=" $values.install.binDir) -}}
{{- if .removes }}
  {{- $args = concat $args (list "--removing" "--" "uninstall") }}
{{- else }}
  {{- $args = concat $args (list "--" "install") }}
  {{- if $values.install.audit }}{{ $args = append $args "--audit" }}{{ end }}
  {{- if $values.install.setAsDefault }}{{ $args = append $args "--set-as-default" }}{{ end }}
  {{- with $values.install.fromHandler }}{{ $args = append $args (print "--from-handler=" .) }}{{ end }}
{{- end }}
{{- $args = append $args (print "--handler=" (.handler | default $values.handler)) -}}
{{- if $values.install.restartContainerd }}{{ $args = append $args "--restart" }}{{ end -}}
{{- include "cgward.container" (dict "root" .root "name" "setup" "args" $args) -}}
{{- end }}

{{- define "cgward.agent" -}}
{{- $values := .Values -}}
{{- $nri := $values.nri }}
{{- $args := list "--in-child" }}
{{- if not $nri.enabled }}{{ $args = append $args "--nri-if-required" }}{{ end }}
{{- $args = concat $args (list "--" "agent" (print "--handler=" $values.handler) (printf "--interval=%d" (int $values.agent.intervalSeconds))) }}
{{- $args = append $args (printf "--listen=[::]:%d" (int $values.agent.port)) }}
{{- if $values.agent.podMetrics }}{{ $args = append $args "--pod-metrics" }}{{ end }}
{{- if ($values.events).enabled }}{{ $args = append $args (print "--publisher-uid=" (include "cgward.publisherUser" .)) }}{{ end }}
{{- if $nri.enabled }}{{ $args = append $args "--nri" }}{{ end }}
{{- if $nri.enforce }}{{ $args = append $args "--nri-enforce" }}{{ end }}
{{- if and $nri.enabled $nri.noWait }}{{ $args = append $args "--nri-no-wait" }}{{ end }}
{{- if $values.repair.enabled }}
  {{- $args = concat $args (list "--repair" (printf "--max-repairs=%d" (int $values.repair.maxPerMinute))) }}
{{- end }}
{{- include "cgward.container" (dict "root" . "name" "agent" "args" $args) -}}
{{- end }}

{{/* Empty under `helm template`, where `lookup` returns not even an empty list. */}}
{{- define "cgward.seesCluster" -}}
{{- if lookup "apps/v1" "DaemonSet" .Release.Namespace "" }}true{{ end }}
{{- end }}

{{/*
The DaemonSet's annotations, which say what this release has put on its nodes. Turning an opt-in off
undoes nothing there, so each upgrade carries them over for `helm uninstall`.
*/}}
{{- define "cgward.footprint" -}}
{{- $live := lookup "apps/v1" "DaemonSet" .Release.Namespace (include "cgward.name" .) }}
{{- $footprint := pick (dig "metadata" "annotations" dict $live) "cgward/handler" "cgward/nri" }}
{{- if .Values.install.enabled }}{{ $_ := set $footprint "cgward/handler" .Values.handler }}{{ end }}
{{- if .Values.nri.enabled }}{{ $_ := set $footprint "cgward/nri" "true" }}{{ end }}
{{- toJson $footprint }}
{{- end }}
