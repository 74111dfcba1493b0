{{- $values := .Values -}}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ include "cgward.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "cgward.labels" . | nindent 4 }}
  annotations: {{ include "cgward.footprint" . }}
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
      {{- $_ := set $annotations "kubectl.kubernetes.io/default-container" "agent" }}
      annotations: {{ toJson $annotations }}
    spec:
      {{- include "cgward.pod" . | nindent 6 }}
      nodeSelector: {{- include "cgward.nodeSelector" . | nindent 8 }}
      automountServiceAccountToken: false
      hostPID: true
      {{- if $values.install.enabled }}
      initContainers:
        - {{- include "cgward.setup" (dict "root" . "removes" $values.install.remove) | nindent 10 }}
      {{- end }}
      containers:
        - {{- include "cgward.agent" . | nindent 10 }}
          ports:
            - {name: metrics, containerPort: {{ int $values.agent.port }}}
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            timeoutSeconds: 5
      {{- if ($values.events).enabled }}
        - name: publisher
          {{- include "cgward.image" . | nindent 10 }}
          command: [/usr/local/bin/cgward-publisher]
          env: [{name: NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}]
          terminationMessagePolicy: FallbackToLogsOnError
          resources: {{ toJson ($values.events.resources | default dict) }}
          volumeMounts: [{name: token, mountPath: /var/run/secrets/kubernetes.io/serviceaccount, readOnly: true}]
          securityContext:
            runAsNonRoot: true
            runAsUser: {{ include "cgward.publisherUser" . }}
            runAsGroup: {{ include "cgward.publisherUser" . }}
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
      serviceAccountName: {{ include "cgward.name" . }}-events
      # What an automatic mount would have, but only in the publisher's container.
      volumes:
        - name: token
          projected:
            sources:
              - serviceAccountToken: {path: token}
              - configMap: {name: kube-root-ca.crt}
              - downwardAPI: {items: [{path: namespace, fieldRef: {fieldPath: metadata.namespace}}]}
      {{- end }}
