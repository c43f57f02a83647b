{{- include "cni-drain.fillBlanks" . -}}
{{- $exposed := or .Values.metrics.onNodeAddress .Values.podMonitor.enabled -}}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ .Release.Name }}
  namespace: {{ .Release.Namespace }}
  labels:
    {{- include "cni-drain.selector" (list . "agent") | nindent 4 }}
spec:
  selector:
    matchLabels:
      {{- include "cni-drain.selector" (list . "agent") | nindent 6 }}
  updateStrategy:
    rollingUpdate:
      maxUnavailable: {{ .Values.maxUnavailable }}
  template:
    metadata:
      labels:
        {{- include "cni-drain.selector" (list . "agent") | nindent 8 }}
      {{- /* A released chart has its own address there, for the report's advice. */}}
      {{- with merge (dict) (.Values.podAnnotations | default dict) (.Chart.Annotations | toJson | fromJson | default dict) }}
      annotations:
        {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      serviceAccountName: {{ .Release.Name }}
      hostNetwork: true
      {{- with include "cni-drain.priority" .Values.priorityClassName }}
      {{ . }}
      {{- end }}
      terminationGracePeriodSeconds: {{ int .Values.terminationGracePeriodSeconds }}
      tolerations:
        {{- toYaml .Values.tolerations | nindent 8 }}
      affinity:
        {{- include "cni-drain.affinity" .Values.affinity | nindent 8 }}
      nodeSelector:
        {{- merge (dict "kubernetes.io/os" "linux") .Values.nodeSelector | toYaml | nindent 8 }}
      {{- with .Values.image.pullSecrets }}
      imagePullSecrets:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      containers:
        - name: agent
          {{- include "cni-drain.image" . | nindent 10 }}
          args:
            - run
            - --install
            - --daemon-set=$(OWN_NAMESPACE)/$(OWN_NAME)
            - --listen={{ if $exposed }}0.0.0.0{{ else }}127.0.0.1{{ end }}:{{ int .Values.metrics.port }}
            - --max-flows={{ int .Values.maxFlows }}
            - --netns-dir={{ .Values.cni.netnsDir }}
            - --gate-port={{ int .Values.gate.port }}
            - --gate-defaults={{ include "cni-drain.gateDefaults" . }}
            - --log-format={{ .Values.log.format }}
            - --log-level={{ .Values.log.level }}
            {{- if and .Values.evacuation.forceDeleteOnNoExecuteTaint (not .Values.evacuation.dryRun) }}
            - --evacuate-after={{ trim .Values.evacuation.after }}
            {{- end }}
          env:
            {{- include "cni-drain.ownName" . | nindent 12 }}
            - {name: CNI_DRAIN_NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
            - {name: CNI_DRAIN_PLUGIN_CONFIG, value: {{ include "cni-drain.pluginConfig" . | quote }}}
            - {name: CNI_DRAIN_RUN_DIR, value: {{ quote .Values.plugin.runDir }}}
            - {name: CNI_DRAIN_CNI_CONF_DIR, value: {{ quote .Values.cni.confDir }}}
            - {name: CNI_DRAIN_CNI_BIN_DIR, value: {{ quote .Values.cni.binDir }}}
            - {name: CNI_DRAIN_TRUST_BIN_DIR, value: {{ .Values.cni.trustBinDir | quote }}}
            - {name: CNI_DRAIN_CONVERT_SINGLE_CONFIG, value: {{ .Values.cni.convertSingleConfig | quote }}}
            {{- with .Values.gate.runtimeClasses }}
            - {name: CNI_DRAIN_GATE_RUNTIME_CLASSES, value: {{ join "," . | quote }}}
            {{- end }}
            {{- with .Values.gate.followNamespaces }}
            - {name: CNI_DRAIN_FOLLOW_NAMESPACES, value: {{ join "," . | quote }}}
            {{- end }}
            {{- if .Values.gate.inject }}
            - {name: CNI_DRAIN_GATE_INJECT, value: "true"}
            - {name: CNI_DRAIN_GATE_PORT, value: {{ int .Values.gate.port | quote }}}
            - {name: CNI_DRAIN_NODE_SELECTOR, value: {{ include "cni-drain.agentNodes" . | quote }}}
            {{- end }}
            - {name: CNI_DRAIN_CGROUP, value: /host/cgroup}
            - {name: CNI_DRAIN_PIN_DIR, value: /host/bpf/cni-drain}
          ports:
            - {name: metrics, containerPort: {{ int .Values.metrics.port }}}
          {{- include "cni-drain.probes" "host: 127.0.0.1, " | nindent 10 }}
          resources:
            {{- toYaml .Values.resources | nindent 12 }}
          securityContext:
            readOnlyRootFilesystem: true
            {{- if .Values.privileged }}
            privileged: true
            {{- else }}
            capabilities: {drop: [ALL], add: [SYS_ADMIN, NET_ADMIN, NET_RAW, DAC_OVERRIDE, CHOWN]}
            seccompProfile: {type: RuntimeDefault}
            {{- end }}
          volumeMounts:
            - {name: run, mountPath: {{ quote .Values.plugin.runDir }}}
            - {name: netns, mountPath: {{ quote .Values.cni.netnsDir }}, mountPropagation: HostToContainer, readOnly: true}
            - {name: cni-conf, mountPath: {{ quote .Values.cni.confDir }}}
            - {name: cni-bin, mountPath: {{ quote .Values.cni.binDir }}}
            - {name: cgroup, mountPath: /host/cgroup, readOnly: true}
            - {name: bpf, mountPath: /host/bpf}
      volumes:
        - {name: run, hostPath: {path: {{ quote .Values.plugin.runDir }}, type: DirectoryOrCreate}}
        - {name: netns, hostPath: {path: {{ quote .Values.cni.netnsDir }}, type: DirectoryOrCreate}}
        - {name: cni-conf, hostPath: {path: {{ quote .Values.cni.confDir }}, type: DirectoryOrCreate}}
        - {name: cni-bin, hostPath: {path: {{ quote .Values.cni.binDir }}, type: DirectoryOrCreate}}
        - {name: cgroup, hostPath: {path: /sys/fs/cgroup, type: Directory}}
        - {name: bpf, hostPath: {path: /sys/fs/bpf, type: Directory}}
---
# It never changes. An agent that sees it go knows that it is being uninstalled.
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .Release.Name }}
  namespace: {{ .Release.Namespace }}
{{- if and (ne .Release.Namespace "kube-system") (or (hasPrefix "system-" (trim .Values.priorityClassName)) .Values.evacuation.forceDeleteOnNoExecuteTaint) }}
---
# GKE admits a system class only in a namespace that has a quota for it.
apiVersion: v1
kind: ResourceQuota
metadata:
  name: {{ .Release.Name }}
  namespace: {{ .Release.Namespace }}
spec:
  hard: {pods: 1G}
  scopeSelector:
    matchExpressions:
      - {scopeName: PriorityClass, operator: In, values: [system-node-critical, system-cluster-critical]}
{{- end }}
