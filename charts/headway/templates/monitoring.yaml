{{- if .Values.dashboards.install }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "headway.name" . }}-dashboards
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- merge (dict) .Values.dashboards.labels (include "headway.labels" . | fromYaml) | toYaml | nindent 4 }}
data: {{- (.Files.Glob "files/*.json").AsConfig | nindent 2 }}
{{- end }}
{{- if .Values.podMonitor.install }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ include "headway.name" . }}-runs
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- merge (dict) .Values.podMonitor.labels (include "headway.labels" . | fromYaml) | toYaml | nindent 4 }}
spec:
  namespaceSelector:
    {{- with .Values.watchNamespace }}
    matchNames: [{{ . | quote }}]
    {{- else }}
    any: true
    {{- end }}
  selector:
    matchLabels: {app.kubernetes.io/name: headway}
  podMetricsEndpoints:
    - port: metrics
      interval: {{ .Values.podMonitor.interval }}
      relabelings:
        - {sourceLabels: [__meta_kubernetes_pod_label_headway_dev_run], targetLabel: run}
        - {sourceLabels: [__meta_kubernetes_pod_label_headway_dev_role], targetLabel: role}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ include "headway.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- merge (dict) .Values.podMonitor.labels (include "headway.labels" . | fromYaml) | toYaml | nindent 4 }}
spec:
  namespaceSelector:
    matchNames: [{{ .Release.Namespace | quote }}]
  selector:
    matchLabels: {{- include "headway.labels" . | nindent 6 }}
  podMetricsEndpoints:
    - port: metrics
      interval: {{ .Values.podMonitor.interval }}
      # Its series name the runs' namespaces, not its own.
      honorLabels: true
{{- end }}
{{- if .Values.alerts.install }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ include "headway.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- merge (dict) .Values.alerts.labels (include "headway.labels" . | fromYaml) | toYaml | nindent 4 }}
spec: {{- .Files.Get "files/alerts.yaml" | nindent 2 }}
{{- end }}
