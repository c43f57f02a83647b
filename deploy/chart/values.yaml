# A value that is left blank means its default.

image:
  # Where the agent's image is. A released chart names the released image.
  repository: localhost/cni-drain
  # The chart's appVersion, if empty.
  tag: ""
  # As in a pod's spec.
  pullPolicy: IfNotPresent
  # As imagePullSecrets in a pod's spec.
  pullSecrets: []

plugin:
  # enforce, or observe, which only records what teardown cost each pod.
  mode: enforce
  # Enforce only in these, and observe the rest. An empty list means all.
  namespaces: []
  # The longest hold.
  deadline: 10s
  # The most that a pod may ask for. If empty, it is 20s, or deadline if that is more.
  maxDeadline: ""
  # An open flow with nothing queued stops holding after this long without data.
  idleAfter: 2s
  # A peer that answers nothing for this long is given up.
  silentAfter: 3s
  # Reset the remaining peers before the link goes.
  reset: true
  # Keep a peer's data from resetting a closed socket.
  shield: true
  # Where the agent's socket and the records are, on the node. It should be on a tmpfs.
  runDir: /run/cni-drain

cni:
  # Where the runtime reads its CNI config. docs/installing.md lists it by platform.
  confDir: /etc/cni/net.d
  # Where the runtime finds its CNI plugins.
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
  # It takes Kubernetes 1.36, or a feature gate. For other clusters, see docs/choosing.md.
  inject: false
  # Pods with a runtimeClassName get the hook only if it is listed here. Before Linux 6.6, the same
  # goes for the filters that move their clients.
  runtimeClasses: []
  # The pods of these namespaces get exact counts in the report, with no hook and no change to any byte.
  followNamespaces: []
  # The port on which the gate listens inside each pod that has it.
  port: 9755
  # The default of a hook's parameter: safe, or one of the rules quiet and idle, which guess.
  until: safe
  # The default of a hook's parameter: the sleep that the gate replaces.
  sleep: 15s
  # The default of a hook's parameter. close overwrites or inserts one header line of HTTP/1.1 responses,
  # and inserts a GOAWAY into HTTP/2 connections. http1 only overwrites. leave changes nothing.
  keepAlive: close
  # The default of a hook's parameter: how long nothing must arrive.
  quiet: 2s
  # The longest wait of a hook that is written by hand. Its sleep, if empty.
  timeout: ""
  # The default of a hook's parameter. If empty, it is 60s under until=safe and otherwise 10s.
  requestTimeout: ""
  # The default of a hook's parameter: the shortest wait.
  min: 0s
  # The default of a hook's parameter: the only ports that count.
  ports: []

evacuation:
  # Force-delete pods with the label cni-drain/evacuate from nodes with a NoExecute taint.
  forceDeleteOnNoExecuteTaint: false
  # When such a pod is due: halfToleration or immediately.
  after: halfToleration
  # Neither release nor delete; only leave an Event for each pod that would be deleted.
  dryRun: false
  # The most deletions in a minute, after a burst of five.
  deletionsPerMinute: 30
  # Where the evacuator runs.
  nodeSelector: {}
  # The evacuator's priority class.
  priorityClassName: system-cluster-critical
  # The evacuator's resources.
  resources:
    requests:
      cpu: 5m
      memory: 32Mi

# For hosts whose SELinux policy stops a container that is not privileged.
privileged: false
# How many flows eBPF can count on a node. One pod may have a quarter of them.
maxFlows: 262144
# Where the agent runs. It is always kept off Fargate, virtual nodes, Windows and other architectures
# than amd64 and arm64. The label replaces a sleep only in pods that select the same nodes.
nodeSelector: {}
# The agent's affinity.
affinity: {}
# The agent's tolerations.
tolerations:
  - operator: Exists
# The agent's priority class, or none.
priorityClassName: system-node-critical
# Annotations for the agent's pods.
podAnnotations: {}
# A stopping agent finishes its running gates, so this should cover the longest gate.
terminationGracePeriodSeconds: 120
# How many agents an upgrade replaces at once.
maxUnavailable: 10%
# The agent's resources.
resources:
  requests:
    cpu: 10m
    memory: 64Mi

log:
  # text or json.
  format: text
  # error, warn, info or debug.
  level: info

metrics:
  # They are on the node's loopback, unless this or podMonitor.enabled is true.
  onNodeAddress: false
  # The agent's HTTP port.
  port: 9754

podMonitor:
  # Add a PodMonitor, which needs the Prometheus operator.
  enabled: false
  # The labels by which Prometheus finds it.
  labels: {}
alerts:
  # Add a PrometheusRule, which needs the Prometheus operator.
  enabled: false
  # The labels by which Prometheus finds it.
  labels: {}

dashboard:
  # Add a ConfigMap with the Grafana dashboard.
  enabled: false
  # The labels by which Grafana's sidecar finds it.
  labels:
    grafana_dashboard: "1"
