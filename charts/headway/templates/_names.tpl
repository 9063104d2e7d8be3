{{- define "headway.name" -}}
{{ .Release.Name | trunc 50 | trimSuffix "-" }}-operator
{{- end }}

{{- /* Objects outside any namespace must not clash with those of a release of the same name in another. */ -}}
{{- define "headway.clusterName" -}}
{{ include "headway.name" . }}.{{ .Release.Namespace }}
{{- end }}

{{- /* Each run's NetworkPolicy lets the operator in by the first of these. */ -}}
{{- define "headway.labels" -}}
app.kubernetes.io/name: headway-operator
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "headway.image" -}}
{{ required "set image.repository to the image that you built: none is published" .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}
{{- end }}
