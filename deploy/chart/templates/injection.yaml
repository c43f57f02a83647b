{{- include "cni-drain.fillBlanks" . -}}
{{- if .Values.gate.inject }}
{{- $apiVersion := include "cni-drain.policyApi" . }}
{{- if not $apiVersion }}
{{- fail "gate.inject needs MutatingAdmissionPolicy, which this cluster does not serve. Leave it false, and use `kubectl cni-drain inject`, as docs/choosing.md shows. Or upgrade to Kubernetes 1.36; or on 1.34 and 1.35 start kube-apiserver with --feature-gates=MutatingAdmissionPolicy=true --runtime-config=admissionregistration.k8s.io/v1beta1=true. With `helm template`, pass --api-versions admissionregistration.k8s.io/v1beta1/MutatingAdmissionPolicy for 1.34 and 1.35, and the same with v1 from 1.36." }}
{{- end }}
{{- if include "cni-drain.isPolicyByJob" . }}
# It grants nothing. It owns the policy that policy-job.yaml makes, which so goes when it does.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ include "cni-drain.policyName" . }}
{{- else }}
{{- range include "cni-drain.policyObjects" . | fromJsonArray }}
---
apiVersion: {{ $apiVersion }}
{{ toYaml . }}
{{- end }}
{{- end }}
{{- end }}
