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

{{/* The account is named as its workload and ConfigMap are, also once kustomize has renamed them all. */}}
{{- define "cni-drain.ownName" -}}
- {name: OWN_NAMESPACE, valueFrom: {fieldRef: {fieldPath: metadata.namespace}}}
- {name: OWN_NAME, valueFrom: {fieldRef: {fieldPath: spec.serviceAccountName}}}
{{- end }}

{{/*
Takes the start of each httpGet. A small CPU request gets next to no time on an overloaded node, and a
restart would only need more. So it takes five minutes with no answer.
*/}}
{{- define "cni-drain.probes" -}}
startupProbe:
  httpGet: { {{- . }}port: metrics, path: /healthz}
  periodSeconds: 1
  timeoutSeconds: 30
  failureThreshold: 600
livenessProbe:
  httpGet: { {{- . }}port: metrics, path: /healthz}
  periodSeconds: 30
  timeoutSeconds: 30
  failureThreshold: 10
readinessProbe:
  httpGet: { {{- . }}port: metrics, path: /readyz}
  periodSeconds: 2
  timeoutSeconds: 30
{{- end }}

{{- define "cni-drain.unprivileged" -}}
runAsNonRoot: true
runAsUser: 65534
readOnlyRootFilesystem: true
allowPrivilegeEscalation: false
capabilities: {drop: [ALL]}
seccompProfile: {type: RuntimeDefault}
{{- end }}

{{/* The newest version in which the cluster serves the policy, or nothing. */}}
{{- define "cni-drain.policyApi" -}}
{{- $newest := "" }}
{{- range list "v1alpha1" "v1beta1" "v1" }}
{{- $candidate := printf "admissionregistration.k8s.io/%s" . }}
{{- if $.Capabilities.APIVersions.Has (printf "%s/MutatingAdmissionPolicy" $candidate) }}{{ $newest = $candidate }}{{ end }}
{{- end }}
{{- $newest }}
{{- end }}

{{/*
Helm cannot leave or return to a revision that names an API which has gone, as each before v1 will.
So policy-job.yaml makes such a policy, in the version that is served when it runs. `helm template`
stores no revision, and its lookup finds nothing.
*/}}
{{- define "cni-drain.isPolicyByJob" -}}
{{- if and .Values.gate.inject (not (hasSuffix "/v1" (include "cni-drain.policyApi" .))) (lookup "v1" "Namespace" "" "kube-system") }}true{{ end }}
{{- end }}

{{- define "cni-drain.policyName" -}}
{{ .Release.Name }}{{ if include "cni-drain.isPolicyByJob" . }}-beta{{ end }}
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
