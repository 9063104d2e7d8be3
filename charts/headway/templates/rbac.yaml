{{- $kind := ternary "ClusterRole" "Role" (empty .Values.watchNamespace) -}}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ include "headway.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "headway.labels" . | nindent 4 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}
metadata:
  name: {{ include "headway.clusterName" . }}
  {{- with .Values.watchNamespace }}
  namespace: {{ . | quote }}
  {{- end }}
  labels: {{- include "headway.labels" . | nindent 4 }}
rules:
  # `delete` is for ttlSecondsAfterFinished.
  - {apiGroups: [headway.dev], resources: [trainingruns], verbs: [list, watch, delete]}
  - {apiGroups: [headway.dev], resources: [trainingruns/status], verbs: [patch]}
  # Some clusters ask for this of whoever sets an owner reference.
  - {apiGroups: [headway.dev], resources: [trainingruns/finalizers], verbs: [update]}
  - {apiGroups: [apps], resources: [deployments], verbs: [get, list, watch, create, patch, delete]}
  - {apiGroups: [""], resources: [configmaps, services], verbs: [get, list, watch, create, patch]}
  - {apiGroups: [""], resources: [persistentvolumeclaims], verbs: [list, watch, create, patch]}
  - {apiGroups: [networking.k8s.io], resources: [networkpolicies], verbs: [get, list, watch, create, patch]}
  # It makes each run's Secret from a key of its own, and can read no other.
  - {apiGroups: [""], resources: [secrets], verbs: [create]}
  - {apiGroups: [""], resources: [secrets], resourceNames: [headway-operator-key], verbs: [get]}
  - {apiGroups: [""], resources: [pods], verbs: [list, watch]}
  - {apiGroups: [""], resources: [events], verbs: [list, create]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
metadata:
  name: {{ include "headway.clusterName" . }}
  {{- with .Values.watchNamespace }}
  namespace: {{ . | quote }}
  {{- end }}
  labels: {{- include "headway.labels" . | nindent 4 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: {{ $kind }}
  name: {{ include "headway.clusterName" . }}
subjects:
  - kind: ServiceAccount
    name: {{ include "headway.name" . }}
    namespace: {{ .Release.Namespace | quote }}
{{- if .Values.crd.install }}
{{- range $role, $verbs := dict "view" "get, list, watch" "edit" "create, update, patch, delete, deletecollection" }}
---
# Adds runs to the built-in `{{ $role }}` role.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: headway-{{ $role }}
  labels:
    rbac.authorization.k8s.io/aggregate-to-{{ $role }}: "true"
rules:
  - {apiGroups: [headway.dev], resources: [trainingruns, trainingruns/scale], verbs: [{{ $verbs }}]}
{{- end }}
{{- end }}
