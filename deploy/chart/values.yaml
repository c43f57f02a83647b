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

# GKE: binDir /home/kubernetes/bin
# k3s: confDir /var/lib/rancher/k3s/agent/etc/cni/net.d, binDir /var/lib/rancher/k3s/data/cni
cni:
  confDir: /etc/cni/net.d
  binDir: /opt/cni/bin
  # Where the runtime mounts the pods' network namespaces.
  netnsDir: /var/run/netns

# The preStop gate's port, and the defaults of its parameters.
gate:
  port: 9755
  quiet: 2s
  # The pod's grace period less 5 s, and at least half of it, if empty.
  timeout: ""
  requestTimeout: 10s
  min: 0s
  ports: []
  until: quiet

evacuation:
  forceDeleteOnNoExecuteTaint: false
  # halfToleration or immediately.
  after: halfToleration
  # Neither release nor delete; only leave an Event for each pod that would be deleted.
  dryRun: false
  deletionsPerMinute: 30
  nodeSelector: {}
  resources:
    requests:
      cpu: 5m
      memory: 32Mi

# For hosts whose SELinux policy or file owners stop a container with two capabilities.
privileged: false
maxFlows: 262144
nodeSelector: {}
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
