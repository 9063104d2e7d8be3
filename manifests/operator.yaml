# Generated from the chart by scripts/manifests.sh.
---
# Source: headway/templates/rbac.yaml
apiVersion: v1
kind: ServiceAccount
metadata:
  name: headway-operator
  namespace: "headway"
  labels:
    app.kubernetes.io/name: headway-operator
    app.kubernetes.io/instance: "headway"
---
# Source: headway/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: headway-operator.headway
  labels:
    app.kubernetes.io/name: headway-operator
    app.kubernetes.io/instance: "headway"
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
# Source: headway/templates/rbac.yaml
# Adds runs to the built-in `edit` role.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: headway-edit
  labels:
    rbac.authorization.k8s.io/aggregate-to-edit: "true"
rules:
  - {apiGroups: [headway.dev], resources: [trainingruns, trainingruns/scale], verbs: [create, update, patch, delete, deletecollection]}
---
# Source: headway/templates/rbac.yaml
# Adds runs to the built-in `view` role.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: headway-view
  labels:
    rbac.authorization.k8s.io/aggregate-to-view: "true"
rules:
  - {apiGroups: [headway.dev], resources: [trainingruns, trainingruns/scale], verbs: [get, list, watch]}
---
# Source: headway/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: headway-operator.headway
  labels:
    app.kubernetes.io/name: headway-operator
    app.kubernetes.io/instance: "headway"
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: headway-operator.headway
subjects:
  - kind: ServiceAccount
    name: headway-operator
    namespace: "headway"
---
# Source: headway/templates/admission.yaml
# The operator makes whatever pod a run describes, so describing one takes the right to make it.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: headway-operator.headway
  labels:
    app.kubernetes.io/name: headway-operator
    app.kubernetes.io/instance: "headway"
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [headway.dev], apiVersions: ["*"], operations: [CREATE, UPDATE], resources: [trainingruns]}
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
# Source: headway/templates/admission.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: headway-operator.headway
  labels:
    app.kubernetes.io/name: headway-operator
    app.kubernetes.io/instance: "headway"
spec:
  policyName: headway-operator.headway
  validationActions: [Deny]

---
# Source: headway/templates/operator.yaml
apiVersion: apps/v1
kind: Deployment
metadata:
  name: headway-operator
  namespace: "headway"
  labels:
    app.kubernetes.io/name: headway-operator
    app.kubernetes.io/instance: "headway"
spec:
  # Runs go on while the operator is away, so one is enough, and it needs no election.
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels:
      app.kubernetes.io/name: headway-operator
      app.kubernetes.io/instance: "headway"
  template:
    metadata:
      labels:
        app.kubernetes.io/name: headway-operator
        app.kubernetes.io/instance: "headway"
    spec:
      serviceAccountName: headway-operator
      enableServiceLinks: false
      terminationGracePeriodSeconds: 15
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
        runAsGroup: 10001
        runAsUser: 10001
      containers:
        - name: operator
          image: "headway:0.1.0"
          imagePullPolicy: IfNotPresent
          command: [headway, operator]
          args:
            - --image=headway:0.1.0
            - --namespace=headway
            - --metrics-namespace=monitoring
            - --http=:8080
          ports:
            - {name: metrics, containerPort: 8080}
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 2
            timeoutSeconds: 10
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            timeoutSeconds: 10
            failureThreshold: 6
          resources:
            limits:
              memory: 512Mi
            requests:
              cpu: 50m
              memory: 192Mi
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
