{{- include "cni-drain.fillBlanks" . -}}
{{- $policy := printf "%s-beta" .Release.Name }}
{{- $api := include "cni-drain.policyApi" . }}
{{- $applies := include "cni-drain.isPolicyByJob" . }}
{{- /* Version 0.3.0 made the policy with no owner, so nothing else would remove that one. */}}
{{- $found := and $api (lookup $api "MutatingAdmissionPolicy" "" $policy) }}
{{- if or $applies (and $found (not $found.metadata.ownerReferences)) }}
{{- $name := printf "%s-policy" .Release.Name }}
{{- $when := ternary "post-upgrade" "post-install,post-upgrade,post-rollback" (empty $applies) }}
{{- $hook := dict "helm.sh/hook" $when "helm.sh/hook-delete-policy" "before-hook-creation,hook-succeeded" | toJson }}
# Whoever may write a policy may change any object, so the account lasts only as long as the Job.
apiVersion: v1
kind: ServiceAccount
metadata: {name: {{ $name }}, namespace: {{ .Release.Namespace }}, annotations: {{ $hook }}}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: {{ $name }}, annotations: {{ $hook }}}
rules:
  - apiGroups: [admissionregistration.k8s.io]
    resources: [mutatingadmissionpolicies, mutatingadmissionpolicybindings]
    resourceNames: [{{ $policy }}, {{ $policy }}-namespaces, {{ $policy }}-pods]
    verbs: [create, patch, delete]
  # The API server asks the same of whoever makes a policy with such a parameter, for the name "*".
  - {apiGroups: [rbac.authorization.k8s.io], resources: [clusterroles], resourceNames: [{{ $policy }}, "*"], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: {{ $name }}, annotations: {{ $hook }}}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}, namespace: {{ .Release.Namespace }}}
---
apiVersion: v1
kind: ConfigMap
metadata: {name: {{ $name }}, namespace: {{ .Release.Namespace }}, annotations: {{ $hook }}}
data:
  objects.json: {{ include "cni-drain.policyObjects" . | toJson }}
---
apiVersion: batch/v1
kind: Job
metadata: {name: {{ $name }}, namespace: {{ .Release.Namespace }}, annotations: {{ $hook }}}
spec:
  template:
    spec:
      serviceAccountName: {{ $name }}
      restartPolicy: OnFailure
      # Any node that is up will do: the agents' own nodes may not exist yet.
      hostNetwork: true
      tolerations: [{operator: Exists, effect: NoSchedule}]
      affinity: {{ include "cni-drain.affinity" dict | fromYaml | toJson }}
      nodeSelector: {kubernetes.io/os: linux}
      imagePullSecrets: {{ toJson .Values.image.pullSecrets }}
      volumes: [{name: policy, configMap: {name: {{ $name }}}}]
      containers:
        - name: policy
          {{- include "cni-drain.image" . | nindent 10 }}
          args: {{ if $applies }}[apply-policy, {{ $policy }}, /policy/objects.json]{{ else }}[remove-policy, {{ $policy }}]{{ end }}
          volumeMounts: [{name: policy, mountPath: /policy}]
          securityContext:
            {{- include "cni-drain.unprivileged" . | nindent 12 }}
{{- end }}
