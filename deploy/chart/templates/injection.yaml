{{- if .Values.gate.inject }}
{{- $apiVersion := "" }}
{{- range list "v1alpha1" "v1beta1" "v1" }}
{{- $candidate := printf "admissionregistration.k8s.io/%s" . }}
{{- if $.Capabilities.APIVersions.Has (printf "%s/MutatingAdmissionPolicy" $candidate) }}{{ $apiVersion = $candidate }}{{ end }}
{{- end }}
{{- if not $apiVersion }}
{{- fail "gate.inject needs MutatingAdmissionPolicy, which this cluster does not serve. Upgrade to Kubernetes 1.36; or on 1.34 and 1.35 start kube-apiserver with --feature-gates=MutatingAdmissionPolicy=true --runtime-config=admissionregistration.k8s.io/v1beta1=true; or leave gate.inject false and write the hook by hand, as docs/gate.md shows. With `helm template`, pass --api-versions admissionregistration.k8s.io/v1/MutatingAdmissionPolicy." }}
{{- end }}
{{- $port := int .Values.gate.port }}
{{- $seconds := "[0-9]+([.][0-9]+)?" }}
{{- $directory := "(/bin/|/usr/bin/)?" -}}
# drain-agent/src/kube/injection.rs explains these rules for `doctor`, and must agree with them.
apiVersion: {{ $apiVersion }}
kind: MutatingAdmissionPolicy
metadata:
  name: {{ .Release.Name }}
spec:
  failurePolicy: Ignore
  # A webhook may add a container afterwards.
  reinvocationPolicy: IfNeeded
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods]}
  variables:
    - name: labels
      expression: object.metadata.?labels.orValue({})
    - name: annotations
      expression: object.metadata.?annotations.orValue({})
    - name: namespaceLabels
      expression: namespaceObject.metadata.?labels.orValue({})
    - name: nodeSelector
      expression: object.spec.?nodeSelector.orValue({})
    - name: allContainers
      expression: object.spec.containers + object.spec.?initContainers.orValue([])
    - name: mode
      expression: >-
        variables.labels[?'cni-drain/gate'].or(variables.namespaceLabels[?'cni-drain/gate']).orValue('off').lowerAscii()
    - name: isOptedOut
      expression: >-
        variables.annotations.exists(key,
          key.lowerAscii() == 'cni-drain/enabled'
            && variables.annotations[key].trim().lowerAscii() in ['false', 'no', 'off', '0']
          || key.lowerAscii() == 'cni-drain/deadline'
            && variables.annotations[key].lowerAscii().matches('^\\s*[+]?([.]?0[0.]*\\s*(ns|us|ms|s|m|h)?\\s*)+$'))
    - name: asksForIstio
      expression: >-
        variables.labels[?'sidecar.istio.io/inject'].or(variables.annotations[?'sidecar.istio.io/inject'])
          .optMap(value, value.trim().lowerAscii() != 'false')
          .or(variables.namespaceLabels[?'istio-injection'].optMap(value, value.lowerAscii() == 'enabled'))
          .orValue('istio.io/rev' in variables.labels || 'istio.io/rev' in variables.namespaceLabels)
    - name: asksForLinkerd
      expression: >-
        variables.annotations[?'linkerd.io/inject'].or(namespaceObject.metadata.?annotations[?'linkerd.io/inject'])
          .orValue('disabled').trim().lowerAscii() != 'disabled'
    - name: isLeftAlone
      expression: >-
        !(variables.mode in ['enabled', 'replace-sleep'])
        || object.spec.?hostNetwork.orValue(false)
        || object.spec.?os.?name.orValue('') == 'windows'
        || variables.nodeSelector[?'kubernetes.io/os'].orValue('') == 'windows'
        || 'kubernetes.io/config.mirror' in variables.annotations
        || variables.isOptedOut
        || variables.allContainers.exists(container, container.?ports.orValue([]).exists(port,
          port.containerPort == {{ $port }} && port.?protocol.orValue('TCP') == 'TCP'))
        || !(object.spec.?runtimeClassName.orValue('') in {{ .Values.gate.runtimeClasses | default list | concat (list "") | toJson }})
        || variables.asksForIstio
        || variables.asksForLinkerd
        || variables.allContainers.exists(container, container.name in ['istio-proxy', 'linkerd-proxy'])
        || variables.labels[?'app.kubernetes.io/name'].orValue('') == 'cni-drain'
    # With no port, a sleep is there for something else. On a node with no agent, it is all there is.
    - name: replacesSleeps
      expression: >-
        variables.mode == 'replace-sleep'
        && variables.allContainers.exists(container, size(container.?ports.orValue([])) > 0)
        {{- range $key, $value := omit (.Values.nodeSelector | default dict) "kubernetes.io/os" }}
        && variables.nodeSelector[?{{ toJson $key }}].orValue('') == {{ toString $value | toJson }}
        {{- end }}
    # For each container, the seconds of a hook that is only a sleep, or ''.
    - name: sleeps
      expression: >-
        object.spec.containers.map(container,
          container.?lifecycle.?preStop.?sleep.optMap(action, string(action.seconds)).orValue(
            container.?lifecycle.?preStop.?exec.?command.optMap(words,
              size(words) == 2 && words[0].matches('^{{ $directory }}sleep$') && words[1].matches('^{{ $seconds }}s?$')
                ? words[1].find('{{ $seconds }}')
              : size(words) == 3 && words[0].matches('^{{ $directory }}(sh|bash)$') && words[1] == '-c'
                && words[2].matches('^\\s*{{ $directory }}sleep[ \\t]+{{ $seconds }}s?\\s*$')
                ? words[2].find('{{ $seconds }}')
              : '').orValue('')))
    - name: changed
      expression: >-
        variables.isLeftAlone ? [] : object.spec.containers.transformList(index, container,
          !container.?lifecycle.?preStop.hasValue() || variables.replacesSleeps && variables.sleeps[index] != '',
          index)
    - name: typed
      expression: >-
        variables.annotations[?'cni-drain/gate-parameters'].orValue('').trim().replace('\r', '').replace('\n', '&')
    # kubelet cannot send anything else. The agent leaves an Event for what is dropped here.
    - name: query
      expression: >-
        !variables.typed.matches('^[?]?[ -"$-~]{0,512}$') ? ''
        : variables.typed.startsWith('?') ? variables.typed.substring(1) : variables.typed
    - name: paths
      expression: >-
        variables.sleeps.map(seconds, [seconds == '' ? '' : 'sleep=' + seconds, variables.query].filter(part, part != ''))
          .map(parts, size(parts) == 0 ? '/cni-drain' : '/cni-drain?' + parts.join('&'))
    - name: changes
      expression: >-
        (variables.annotations[?'cni-drain/gate-injected'].optMap(earlier, [earlier]).orValue([])
          + variables.changed.map(index,
            (variables.sleeps[index] == '' ? 'added the hook to ' : 'replaced sleep ' + variables.sleeps[index] + ' in ')
              + object.spec.containers[index].name)).join('; ')
  mutations:
    - patchType: JSONPatch
      jsonPatch:
        expression: >-
          size(variables.changed) == 0 ? [] :
          variables.changed.filter(index, !has(object.spec.containers[index].lifecycle)).map(index,
            JSONPatch{op: 'add', path: '/spec/containers/' + string(index) + '/lifecycle', value: {}})
          + variables.changed.map(index,
            JSONPatch{op: 'add', path: '/spec/containers/' + string(index) + '/lifecycle/preStop',
              value: {'httpGet': {'path': dyn(variables.paths[index]), 'port': dyn({{ $port }})}}})
          + (has(object.metadata.annotations) ? [] : [JSONPatch{op: 'add', path: '/metadata/annotations', value: {}}])
          + [JSONPatch{op: 'add', path: '/metadata/annotations/cni-drain~1gate-injected', value: variables.changes}]
{{- range $name, $selector := dict "namespaces" "namespaceSelector" "pods" "objectSelector" }}
---
apiVersion: {{ $apiVersion }}
kind: MutatingAdmissionPolicyBinding
metadata:
  name: {{ $.Release.Name }}-{{ $name }}
spec:
  policyName: {{ $.Release.Name }}
  matchResources:
    {{ $selector }}:
      matchExpressions:
        - {key: cni-drain/gate, operator: Exists}
{{- end }}
{{- end }}
