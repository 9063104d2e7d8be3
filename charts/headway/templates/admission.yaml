{{- if .Values.admissionPolicy.install }}
# The operator makes whatever pod a run describes, so describing one takes the right to make it.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ include "headway.clusterName" . }}
  labels: {{- include "headway.labels" . | nindent 4 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [headway.dev], apiVersions: ["*"], operations: [CREATE, UPDATE], resources: [trainingruns]}
    {{- with .Values.watchNamespace }}
    namespaceSelector:
      matchLabels: {kubernetes.io/metadata.name: {{ . | quote }}}
    {{- end }}
  matchConditions:
    - name: the-spec-changes
      expression: oldObject == null || object.spec != oldObject.spec
  validations:
    - expression: authorizer.group('').resource('pods').namespace(request.namespace).check('create').allowed()
      reason: Forbidden
      message: a run makes pods, so only someone who may create pods in its namespace can create or change it
    - expression: >-
        has(object.spec.storage.url) || has(object.spec.storage.claimName) ||
        authorizer.group('').resource('persistentvolumeclaims').namespace(request.namespace).check('create').allowed()
      reason: Forbidden
      message: this run makes a claim, which you may not create; give storage.claimName or storage.url
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ include "headway.clusterName" . }}
  labels: {{- include "headway.labels" . | nindent 4 }}
spec:
  policyName: {{ include "headway.clusterName" . }}
  validationActions: [Deny]
{{- end }}
