{{/*
Helm drops a value that is left blank, and its default with it. This puts the default back, from
defaults.yaml, because a template cannot read values.yaml. Every template calls it first.
*/}}
{{- define "cni-drain.fillBlanks" -}}
{{- include "cni-drain.fill" (list .Values (.Files.Get "defaults.yaml" | fromYaml)) }}
{{- end }}

{{/* Takes a list of the values and their defaults. A blank is the only way to remove resources or a label. */}}
{{- define "cni-drain.fill" -}}
{{- $values := first . }}
{{- range $key, $default := omit (last .) "resources" }}
{{- $value := index $values $key }}
{{- if or (kindIs "invalid" $value) (eq (toString $value | trim) "") }}
{{- $_ := set $values $key $default }}
{{- else if and (kindIs "map" $default) (ne $key "labels") }}
{{- include "cni-drain.fill" (list $value $default) }}
{{- end }}
{{- end }}
{{- end }}
