image:
  # No image is published: build one, as the README says, and name it here.
  repository: ""
  # The chart's appVersion if empty.
  tag: ""
  pullPolicy: IfNotPresent
# For the operator's own pod. A run names its own in its pod template.
imagePullSecrets: []

# The image of runs that name none, such as a CUDA build. The operator's own if empty.
runImage: ""

# Serve only this namespace, with a Role there in place of a ClusterRole.
watchNamespace: ""

# Your Prometheus's namespace. Each run's NetworkPolicy lets it, and no other, reach the metrics port.
metricsNamespace: monitoring

crd:
  # Install the CRD, and upgrade it with the chart. Only one release in a cluster can.
  install: true

admissionPolicy:
  # Let only those who may create pods in a namespace create or change a run there.
  install: true

# The operator takes about 110 MB, and 140 kB more for each active run.
resources:
  requests: {cpu: 50m, memory: 192Mi}
  limits: {memory: 512Mi}
podSecurityContext:
  runAsUser: 10001
  runAsGroup: 10001
podAnnotations: {}
nodeSelector: {}
tolerations: []
priorityClassName: ""

dashboards:
  # A ConfigMap with both dashboards, labelled for Grafana's sidecar.
  install: true
  labels:
    grafana_dashboard: "1"

# These two need the Prometheus Operator's CRDs, and often a label that your Prometheus selects.
podMonitor:
  install: false
  labels: {}
  interval: 15s
alerts:
  install: false
  labels: {}
