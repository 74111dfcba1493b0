{{- $values := .Values -}}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ include "cgward.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "cgward.labels" . | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "cgward.selector" . | nindent 6 }}
  # A node whose pod does not become ready stops the rollout.
  updateStrategy:
    type: RollingUpdate
    rollingUpdate: {maxUnavailable: 1, maxSurge: 0}
  minReadySeconds: {{ int $values.rollout.minReadySeconds }}
  template:
    metadata:
      labels: {{- include "cgward.labels" . | nindent 8 }}
      {{- $annotations := deepCopy $values.podAnnotations }}
      {{- if not (include "cgward.hasAppArmorField" .) }}
        {{- range $values.install.enabled | ternary (list "agent" "setup") (list "agent") }}
          {{- $_ := set $annotations (print "container.apparmor.security.beta.kubernetes.io/" .) "unconfined" }}
        {{- end }}
      {{- end }}
      annotations: {{ toJson $annotations }}
    spec:
      {{- include "cgward.pod" . | nindent 6 }}
      nodeSelector: {{- include "cgward.nodeSelector" . | nindent 8 }}
      automountServiceAccountToken: false
      hostPID: true
      {{- if $values.install.enabled }}
      {{- $command := list "install" }}
      {{- if $values.install.audit }}{{ $command = append $command "--audit" }}{{ end }}
      {{- if $values.install.setAsDefault }}{{ $command = append $command "--set-as-default" }}{{ end }}
      {{- with $values.install.fromHandler }}{{ $command = append $command (print "--from-handler=" .) }}{{ end }}
      initContainers:
        - {{- include "cgward.setup" (dict "root" . "options" list "command" $command) | nindent 10 }}
      {{- end }}
      {{- $args := list "--in-child" "--" "agent" (print "--handler=" $values.handler) (printf "--interval=%d" (int $values.agent.intervalSeconds)) }}
      {{- $args = append $args (printf "--listen=[::]:%d" (int $values.agent.port)) }}
      {{- if $values.agent.podMetrics }}{{ $args = append $args "--pod-metrics" }}{{ end }}
      {{- /* `helm upgrade --reuse-values` from a release without NRI leaves the whole table out. */}}
      {{- if ($values.nri).enabled }}{{ $args = append $args "--nri" }}{{ end }}
      {{- if ($values.nri).enforce }}{{ $args = append $args "--nri-enforce" }}{{ end }}
      {{- if $values.repair.enabled }}
        {{- $args = concat $args (list "--repair" (printf "--max-repairs=%d" (int $values.repair.maxPerMinute))) }}
      {{- end }}
      containers:
        - {{- include "cgward.container" (dict "root" . "name" "agent" "args" $args) | nindent 10 }}
          ports:
            - {name: metrics, containerPort: {{ int $values.agent.port }}}
          readinessProbe:
            httpGet: {path: /healthz, port: metrics}
            timeoutSeconds: 5
