# Generated from values.yaml by `cargo xtask manifest`.
image:
  repository: localhost/cni-drain
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []
plugin:
  mode: enforce
  namespaces: []
  deadline: 10s
  maxDeadline: ""
  idleAfter: 2s
  silentAfter: 3s
  reset: true
  shield: true
  runDir: /run/cni-drain
cni:
  confDir: /etc/cni/net.d
  binDir: /opt/cni/bin
  trustBinDir: false
  convertSingleConfig: false
  netnsDir: /var/run/netns
gate:
  inject: false
  runtimeClasses: []
  followNamespaces: []
  port: 9755
  until: safe
  sleep: 15s
  keepAlive: close
  quiet: 2s
  timeout: ""
  requestTimeout: ""
  min: 0s
  ports: []
evacuation:
  forceDeleteOnNoExecuteTaint: false
  after: halfToleration
  dryRun: false
  deletionsPerMinute: 30
  nodeSelector: {}
  priorityClassName: system-cluster-critical
  resources:
    requests:
      cpu: 5m
      memory: 32Mi
privileged: false
maxFlows: 262144
nodeSelector: {}
affinity: {}
tolerations:
  - operator: Exists
priorityClassName: system-node-critical
podAnnotations: {}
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
  onNodeAddress: false
  port: 9754
podMonitor:
  enabled: false
  labels: {}
alerts:
  enabled: false
  labels: {}
dashboard:
  enabled: false
  labels:
    grafana_dashboard: "1"
