{{/* Takes a list of the root context and the component's name. */}}
{{- define "cni-drain.selector" -}}
app.kubernetes.io/name: cni-drain
app.kubernetes.io/instance: {{ (first .).Release.Name }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{- define "cni-drain.image" -}}
image: {{ printf "%s:%v" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
{{- end }}

{{- define "cni-drain.pluginConfig" -}}
{{- $keys := dict }}
{{- range $key, $value := .Values.plugin }}
{{- if ne (toString $value | trim) "" }}{{ $_ := set $keys $key $value }}{{ end }}
{{- end }}
{{- toJson $keys }}
{{- end }}

{{- define "cni-drain.gateDefaults" -}}
{{- $pairs := list }}
{{- range $key, $value := omit .Values.gate "inject" "port" "runtimeClasses" "followNamespaces" }}
{{- $text := ternary (join "," $value) (toString $value | trim) (kindIs "slice" $value) }}
{{- if $text }}{{ $pairs = append $pairs (printf "%s=%s" $key $text) }}{{ end }}
{{- end }}
{{- join "&" $pairs }}
{{- end }}

{{/* Takes a list of the root context and a name. Binds the account to the two roles of that name. */}}
{{- define "cni-drain.account" -}}
{{- $namespace := (first .).Release.Namespace }}
{{- $name := index . 1 -}}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $name }}
  namespace: {{ $namespace }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ $name }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}, namespace: {{ $namespace }}}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ $name }}
  namespace: {{ $namespace }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}, namespace: {{ $namespace }}}
{{- end }}
