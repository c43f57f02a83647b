{{- include "cni-drain.fillBlanks" . -}}
{{- if .Values.evacuation.forceDeleteOnNoExecuteTaint }}
{{- $name := printf "%s-evacuator" .Release.Name -}}
{{ include "cni-drain.account" (list . $name) }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $name }}
rules:
  - {apiGroups: [""], resources: [nodes], verbs: [get, list, watch]}
  - {apiGroups: [""], resources: [pods], verbs: [list, watch{{ if not .Values.evacuation.dryRun }}, delete{{ end }}]}
  - {apiGroups: [""], resources: [events], verbs: [create]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace }}
rules:
  - {apiGroups: [""], resources: [configmaps], resourceNames: [{{ $name }}], verbs: [get, patch]}
---
# The evacuator notes here when it first saw each taint that has no timeAdded.
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace }}
  labels:
    {{- include "cni-drain.selector" (list . "evacuator") | nindent 4 }}
spec:
  replicas: 1
  selector:
    matchLabels:
      {{- include "cni-drain.selector" (list . "evacuator") | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "cni-drain.selector" (list . "evacuator") | nindent 8 }}
    spec:
      serviceAccountName: {{ $name }}
      {{- with include "cni-drain.priority" .Values.evacuation.priorityClassName }}
      {{ . }}
      {{- end }}
      # These replace the default 300 s, so that it leaves a failed node at once.
      tolerations:
        - {key: node.kubernetes.io/not-ready, operator: Exists, effect: NoExecute, tolerationSeconds: 0}
        - {key: node.kubernetes.io/unreachable, operator: Exists, effect: NoExecute, tolerationSeconds: 0}
      nodeSelector:
        {{- merge (dict "kubernetes.io/os" "linux") .Values.evacuation.nodeSelector | toYaml | nindent 8 }}
      {{- with .Values.image.pullSecrets }}
      imagePullSecrets:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      containers:
        - name: evacuator
          {{- include "cni-drain.image" . | nindent 10 }}
          args:
            - evacuator
            - --after={{ trim .Values.evacuation.after }}
            - --state=$(OWN_NAMESPACE)/$(OWN_NAME)
            - --deletions-per-minute={{ int .Values.evacuation.deletionsPerMinute }}
            - --listen=0.0.0.0:9756
            - --log-format={{ .Values.log.format }}
            - --log-level={{ .Values.log.level }}
            {{- if .Values.evacuation.dryRun }}
            - --dry-run
            {{- end }}
          env:
            {{- include "cni-drain.ownName" . | nindent 12 }}
          ports:
            - {name: metrics, containerPort: 9756}
          {{- include "cni-drain.probes" "" | nindent 10 }}
          resources:
            {{- toYaml .Values.evacuation.resources | nindent 12 }}
          securityContext:
            {{- include "cni-drain.unprivileged" . | nindent 12 }}
{{- end }}
