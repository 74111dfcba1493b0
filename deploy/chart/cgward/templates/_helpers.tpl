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

{{/* A container that runs cgward on the node. Takes the root context, a name and the arguments. */}}
{{- define "cgward.container" -}}
{{- $values := .root.Values -}}
name: {{ .name }}
image: {{ printf "%s:%s" $values.image.repository ($values.image.tag | default .root.Chart.AppVersion) | quote }}
imagePullPolicy: {{ $values.image.pullPolicy }}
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

{{/* The init container that runs `install` or `uninstall`. Takes the root context, options of on-host, and the command. */}}
{{- define "cgward.setup" -}}
{{- $values := .root.Values -}}
{{- $args := concat (list (print "--copy-to=" $values.install.binDir)) .options (list "--") .command -}}
{{- $args = append $args (print "--handler=" $values.handler) -}}
{{- if $values.install.restartContainerd }}{{ $args = append $args "--restart" }}{{ end -}}
{{- include "cgward.container" (dict "root" .root "name" "setup" "args" $args) -}}
{{- end }}
