{{- include "cni-drain.fillBlanks" . -}}
{{- $evacuates := and .Values.evacuation.forceDeleteOnNoExecuteTaint (not .Values.evacuation.dryRun) -}}
{{ include "cni-drain.account" (list . .Release.Name) }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ .Release.Name }}
rules:
  - {apiGroups: [""], resources: [pods], verbs: [get, list, watch]}
  - {apiGroups: [""], resources: [events], verbs: [create]}
  - {apiGroups: [""], resources: [nodes], verbs: [get{{ if $evacuates }}, list, watch{{ end }}]}
  - {apiGroups: [""], resources: [namespaces], verbs: [get, list, watch]}
  - {apiGroups: [""], resources: [services], verbs: [list]}
  - {apiGroups: [discovery.k8s.io], resources: [endpointslices], verbs: [list]}
  - {apiGroups: [apps], resources: [deployments], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ .Release.Name }}
  namespace: {{ .Release.Namespace }}
rules:
  - {apiGroups: [apps], resources: [daemonsets], resourceNames: [{{ .Release.Name }}], verbs: [get]}
  - {apiGroups: [""], resources: [configmaps], resourceNames: [{{ .Release.Name }}], verbs: [list, watch]}
