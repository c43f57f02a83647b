{{/* An affinity, with the nodes that cannot run the agent taken out of each of its terms. */}}
{{- define "cni-drain.affinity" -}}
{{- $capable := list
  (dict "key" "kubernetes.io/arch" "operator" "In" "values" (list "amd64" "arm64"))
  (dict "key" "eks.amazonaws.com/compute-type" "operator" "NotIn" "values" (list "fargate"))
  (dict "key" "type" "operator" "NotIn" "values" (list "virtual-kubelet")) }}
{{- $affinity := deepCopy . }}
{{- $ofNodes := $affinity.nodeAffinity | default dict }}
{{- $terms := ($ofNodes.requiredDuringSchedulingIgnoredDuringExecution).nodeSelectorTerms | default (list dict) }}
{{- range $terms }}{{ $_ := set . "matchExpressions" (concat (.matchExpressions | default list) $capable) }}{{ end }}
{{- $_ := set $ofNodes "requiredDuringSchedulingIgnoredDuringExecution" (dict "nodeSelectorTerms" $terms) }}
{{- set $affinity "nodeAffinity" $ofNodes | toYaml }}
{{- end }}

{{/*
As JSON, what a pod must select to be sure of an agent. Only such a pod may lose its sleep. No
selector says what an affinity or a taint leaves, so a label that the user must set stands for those.
*/}}
{{- define "cni-drain.agentNodes" -}}
{{- $nodes := dict }}
{{- range $key, $value := omit .Values.nodeSelector "kubernetes.io/os" }}{{ $_ := set $nodes $key (toString $value) }}{{ end }}
{{- $isNarrowed := or (.Values.affinity.nodeAffinity).requiredDuringSchedulingIgnoredDuringExecution .Values.affinity.podAffinity .Values.affinity.podAntiAffinity }}
{{- if or $isNarrowed (not (has (dict "operator" "Exists") .Values.tolerations)) }}
{{- $_ := set $nodes "cni-drain/agent" "true" }}
{{- end }}
{{- toJson $nodes }}
{{- end }}

{{- define "cni-drain.priority" -}}
{{- if ne (trim . | lower) "none" }}priorityClassName: {{ trim . | quote }}{{ end }}
{{- end }}
