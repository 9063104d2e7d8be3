{{- /* Not in crds/, which Helm never upgrades. */ -}}
{{- if .Values.crd.install }}
{{ .Files.Get "files/crd.yaml" }}
{{- end }}
