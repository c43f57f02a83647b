groups:
  - name: cni-drain
    rules:
      - alert: CniDrainAgentDown
        # A node with no agent pod has no series. kube-state-metrics knows how many there should be.
        expr: |
          up{job="cni-drain", container!="evacuator"} == 0
          or absent(up{job="cni-drain", container!="evacuator"})
          or max(kube_daemonset_status_desired_number_scheduled{daemonset="cni-drain"})
            > count(up{job="cni-drain", container!="evacuator"})
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: With no agent, hooks only sleep, and those of new pods do nothing. DEL still holds.
      - alert: CniDrainNotInstalled
        expr: cni_drain_installed == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The plugin is not in this node's conflist. Run drain-agent doctor there.
      - alert: CniDrainUnreachable
        expr: cni_drain_sandboxes_unreachable > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The agent cannot open some pods' network namespaces. Run drain-agent doctor there.
      - alert: CniDrainGateFailed
        expr: cni_drain_gates_failed > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: A pod has a preStop hook that no gate listens for. Its Events say why.
      - alert: CniDrainRequestsFailed
        expr: |
          sum by (namespace, kind, workload) (
            increase(cni_drain_workload_requests_cut_total[1h])
            + increase(cni_drain_workload_connections_refused_total[1h])
          ) > 0
        labels: {severity: warning}
        annotations:
          summary: Terminating pods of this workload fail requests. Run kubectl cni-drain report for the remedy.
      - alert: CniDrainDeadlineReached
        expr: increase(cni_drain_holds_total{outcome="deadline"}[1h]) > 3
        labels: {severity: info}
        annotations:
          summary: Holds keep ending with bytes left. Consider a longer deadline.
      - alert: CniDrainPeersNotReset
        expr: increase(cni_drain_flows_not_reset_total[1h]) > 0
        labels: {severity: info}
        annotations:
          summary: Some clients of deleted pods got no reset, and may hang. The pods' Events name them.
      - alert: CniDrainFaults
        expr: increase(cni_drain_faults_total[10m]) > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: The agent keeps giving slower or less complete answers. Its log says why.
