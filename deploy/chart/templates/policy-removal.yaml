{{- include "cni-drain.fillBlanks" . -}}
{{- $policy := printf "%s-beta" .Release.Name }}
{{- $api := include "cni-drain.policyApi" . }}
{{- $when := "" }}
{{- if include "cni-drain.isPolicyAHook" . }}
{{- $when = "post-delete" }}
{{- else if and $api (lookup $api "MutatingAdmissionPolicy" "" $policy) }}
{{- $when = "post-upgrade,post-rollback,post-delete" }}
{{- else if and $api (not (hasSuffix "/v1" $api)) (lookup "v1" "Namespace" "" "kube-system") }}
{{- $when = "post-rollback" }}
{{- end }}
{{- if $when }}
{{- $name := printf "%s-policy-removal" .Release.Name }}
{{- $hook := dict "helm.sh/hook" $when "helm.sh/hook-delete-policy" "before-hook-creation,hook-succeeded" | toJson }}
# Helm never removes what a hook has made. _helpers.tpl says why the policy is that.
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
    verbs: [delete]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: {{ $name }}, annotations: {{ $hook }}}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}, namespace: {{ .Release.Namespace }}}
---
apiVersion: batch/v1
kind: Job
metadata: {name: {{ $name }}, namespace: {{ .Release.Namespace }}, annotations: {{ $hook }}}
spec:
  template:
    spec:
      serviceAccountName: {{ $name }}
      restartPolicy: OnFailure
      # It runs where an agent has, but on no node that is down.
      hostNetwork: true
      tolerations: [{operator: Exists, effect: NoSchedule}]
      affinity: {{ include "cni-drain.affinity" . | fromYaml | toJson }}
      nodeSelector: {{ merge (dict "kubernetes.io/os" "linux") .Values.nodeSelector | toJson }}
      imagePullSecrets: {{ toJson .Values.image.pullSecrets }}
      containers:
        - name: remove
          {{- include "cni-drain.image" . | nindent 10 }}
          args: [remove-policy, {{ $policy }}]
          securityContext:
            {{- include "cni-drain.unprivileged" . | nindent 12 }}
{{- end }}
