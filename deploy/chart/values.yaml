# A value that is left blank means its default.

image:
  # The name that `cargo xtask image` gives it.
  repository: localhost/cni-drain
  # The chart's appVersion, if empty.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

# The plugin's keys. docs/configuration.md explains each.
plugin:
  mode: enforce
  namespaces: []
  deadline: 10s
  # 20s, or deadline if that is more, if empty.
  maxDeadline: ""
  idleAfter: 2s
  silentAfter: 3s
  reset: true
  shield: true
  runDir: /run/cni-drain

# These must be the runtime's own directories. docs/installing.md lists them by platform.
cni:
  confDir: /etc/cni/net.d
  binDir: /opt/cni/bin
  # For a runtime that searches several directories: binDir is one of them, though the chain's
  # other plugins are not all in it. If that is not so, no pod can start.
  trustBinDir: false
  # Replace a single .conf by a .conflist, even if a daemon owns the file.
  convertSingleConfig: false
  # Where the runtime mounts the pods' network namespaces.
  netnsDir: /var/run/netns

gate:
  # Let the label cni-drain/gate add a wait to new pods that have no hook, or replace a sleep.
  # It takes Kubernetes 1.36, or a feature gate. For other clusters, see docs/injection.md.
  inject: false
  # Pods with a runtimeClassName get the hook only if it is listed here. Before Linux 6.6, the same
  # goes for the filters that move their clients.
  runtimeClasses: []
  # The pods of these namespaces get exact counts in the report, with no hook and no change to any byte.
  followNamespaces: []
  port: 9755
  # The rest are the defaults of a hook's parameters, which docs/gate.md explains.
  # safe, quiet or idle.
  until: safe
  # The sleep that the gate replaces.
  sleep: 15s
  # While a gate runs, close overwrites or inserts one header line of HTTP/1.1 responses, and inserts a
  # GOAWAY into HTTP/2 connections. http1 only overwrites. leave changes nothing.
  keepAlive: close
  quiet: 2s
  # The longest wait of a hook that is written by hand. Its sleep, if empty.
  timeout: ""
  # 60s under until=safe and otherwise 10s, if empty.
  requestTimeout: ""
  min: 0s
  ports: []

evacuation:
  forceDeleteOnNoExecuteTaint: false
  # halfToleration or immediately.
  after: halfToleration
  # Neither release nor delete; only leave an Event for each pod that would be deleted.
  dryRun: false
  deletionsPerMinute: 30
  nodeSelector: {}
  priorityClassName: system-cluster-critical
  resources:
    requests:
      cpu: 5m
      memory: 32Mi

# For hosts whose SELinux policy stops a container that is not privileged.
privileged: false
maxFlows: 262144
# Where the agent runs. It is always kept off Fargate, virtual nodes, Windows and other architectures
# than amd64 and arm64.
nodeSelector: {}
affinity: {}
tolerations:
  - operator: Exists
# Or none.
priorityClassName: system-node-critical
podAnnotations: {}
# A stopping agent finishes its running gates, so this should cover the longest gate.
terminationGracePeriodSeconds: 120
maxUnavailable: 10%
resources:
  requests:
    cpu: 10m
    memory: 64Mi

log:
  format: text
  level: info

metrics:
  # On the node's loopback, unless this or podMonitor.enabled is true.
  onNodeAddress: false
  port: 9754

# Both need the Prometheus operator.
podMonitor:
  enabled: false
  labels: {}
alerts:
  enabled: false
  labels: {}

# A ConfigMap with the Grafana dashboard, and the label by which Grafana's sidecar finds it.
dashboard:
  enabled: false
  labels:
    grafana_dashboard: "1"
