{{- /* Helm prints the name of what an uninstall keeps, and nothing else of a chart's. */ -}}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .Release.Name }}-run-inject-undo-to-get-replaced-sleeps-back
  namespace: {{ .Release.Namespace }}
  annotations:
    helm.sh/resource-policy: keep
data:
  why: |
    Without cni-drain, a hook that `kubectl cni-drain inject` wrote does nothing, so a pod whose sleep it
    replaced has no sleep. The command gives each such workload its own hooks back, which replaces its pods.
    It tries again if a workload changes meanwhile, which gives a conflict.
    Take `inject` out of your pipelines too, and then remove this ConfigMap.
  command: |
    kubectl get deployments,statefulsets,daemonsets -A -o go-template='
      {{`{{- range .items}}{{$it := .}}{{with .spec.template.metadata.annotations}}`}}
      {{`{{- if index . "cni-drain/gate-original-hooks"}}`}}
      {{`{{- printf "%s %s/%s\n" $it.metadata.namespace $it.kind $it.metadata.name}}{{end}}{{end}}{{end}}`}}' |
    while read -r namespace workload; do
      for try in 1 2 3 4 5; do
        kubectl get -n "$namespace" "$workload" -o yaml | kubectl cni-drain inject --undo | kubectl replace -f - && break
      done
    done
