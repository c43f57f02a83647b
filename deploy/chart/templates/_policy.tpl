{{/* The policy and its bindings, as a JSON list of objects with no apiVersion. */}}
{{- define "cni-drain.policyObjects" }}
{{- $name := include "cni-drain.policyName" . }}
{{- $objects := list (include "cni-drain.policy" . | fromYaml) }}
{{- range $suffix, $selector := dict "namespaces" "namespaceSelector" "pods" "objectSelector" }}
{{- $hasLabel := dict "matchExpressions" (list (dict "key" "cni-drain/gate" "operator" "Exists")) }}
{{- $role := dict "name" $name "parameterNotFoundAction" "Allow" }}
{{- $spec := dict "policyName" $name "paramRef" $role "matchResources" (dict $selector $hasLabel) }}
{{- $objects = append $objects (dict "kind" "MutatingAdmissionPolicyBinding" "metadata" (dict "name" (printf "%s-%s" $name $suffix)) "spec" $spec) }}
{{- end }}
{{- toJson $objects }}
{{- end }}

{{- define "cni-drain.policy" }}
{{- $port := int .Values.gate.port }}
{{- $digits := "[0-9]{1,9}" }}
{{- $time := printf "(%s([.][0-9]{0,9})?|[.]%s)[smhd]?" $digits $digits }}
{{- $number := "[0-9]{1,5}([.][0-9]{1,3})?" }}
{{- $directory := "([A-Za-z0-9/._+@-]*/)?" }}
{{- $sleep := toString .Values.gate.sleep | nospace | lower }}
{{- $sleep = ternary (printf "%ss" $sleep) $sleep (regexMatch "[0-9.]$" $sleep) }}
# drain-pod has these rules, with their reasons. A test holds the two together.
kind: MutatingAdmissionPolicy
metadata:
  name: {{ include "cni-drain.policyName" . }}
spec:
  failurePolicy: Ignore
  # The parameter is never read. It is the release's ClusterRole of the same name, and without it the
  # policy changes no pod. A ConfigMap would have each API server cache all of the cluster's.
  paramKind: {apiVersion: rbac.authorization.k8s.io/v1, kind: ClusterRole}
  # A webhook may change the pod afterwards. The second pass starts from what the first replaced.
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
    - name: isVirtual
      expression: >-
        object.spec.?schedulerName.orValue('') == 'fargate-scheduler'
        || 'eks.amazonaws.com/fargate-profile' in variables.labels
        || variables.nodeSelector[?'eks.amazonaws.com/compute-type'].orValue('') == 'fargate'
        || variables.nodeSelector[?'type'].orValue('') == 'virtual-kubelet'
        || object.spec.?tolerations.orValue([]).exists(toleration, toleration.?key.orValue('')
          in ['virtual-kubelet.io/provider', 'azure.com/aci', 'eks.amazonaws.com/compute-type'])
    - name: runtimeClass
      expression: >-
        object.spec.?runtimeClassName.orValue(
          variables.annotations[?'io.kubernetes.cri.untrusted-workload'].orValue('') == 'true' ? 'untrusted' : '')
    - name: isApplied
      expression: >-
        'kubectl.kubernetes.io/last-applied-configuration' in variables.annotations
        || 'meta.helm.sh/release-name' in variables.annotations
        || dyn(object.metadata).?managedFields.orValue([]).exists(entry, entry.?operation.orValue('') == 'Apply')
    # What an earlier pass has kept of the pod as it was.
    - name: wasChanged
      expression: >-
        'cni-drain/gate-original-hooks' in variables.annotations
    - name: kept
      expression: >-
        variables.annotations[?'cni-drain/gate-original-hooks'].orValue('').split(';')
    - name: graceNow
      expression: object.spec.?terminationGracePeriodSeconds.orValue(30)
    - name: grace
      expression: >-
        variables.wasChanged && variables.annotations[?'cni-drain/gate-raised-grace'].orValue('')
          .matches('^{{ $digits }} to ' + string(variables.graceNow) + '$')
        ? int(variables.annotations['cni-drain/gate-raised-grace'].split(' ')[0]) : variables.graceNow
    # A hook as text is '' for none, 'sleep|15', 'exec|sh|-c|sleep 15', or '?' for any other.
    - name: onlyASleep
      expression: >-
        '^(sleep[|]{{ $digits }}|exec[|]{{ $directory }}sleep[|]{{ $time }}'
        + '|exec[|]{{ $directory }}(sh|bash)[|]-c[|]\\s*{{ $directory }}sleep[ \\t]+{{ $time }}\\s*)$'
    # For each container, the hook that ours has replaced, or '?'.
    - name: replaced
      expression: >-
        object.spec.containers.map(container,
          !container.?lifecycle.?preStop.?httpGet.optMap(action, dyn(action.port) == {{ $port }}
            || action.?path.orValue('').startsWith('/app-lifecycle/')).orValue(false) ? '?'
          : variables.kept.filter(entry, entry.startsWith(container.name + '='))[?0]
            .optMap(entry, entry.substring(size(container.name) + 1))
            .optMap(hook, hook == '' || hook.matches(variables.onlyASleep) ? hook : '?').orValue('?'))
    - name: hooks
      expression: >-
        object.spec.containers.transformList(index, container,
          variables.replaced[index] != '?' ? variables.replaced[index]
          : !container.?lifecycle.?preStop.hasValue() ? ''
          : container.lifecycle.preStop.?sleep.optMap(action, 'sleep|' + string(action.seconds))
            .or(container.lifecycle.preStop.?exec.?command.optMap(words,
              words.exists(word, word.contains('|')) ? '?' : 'exec|' + words.join('|')))
            .optMap(hook, hook.matches(variables.onlyASleep) ? hook : '?').orValue('?'))
    - name: sleeps
      expression: variables.hooks.map(hook, hook.find('[0-9.]+[smhd]?\\s*$').find('[0-9.]+[mhd]?'))
    - name: milliseconds
      expression: >-
        variables.sleeps.map(time, time == '' ? -1 : int(double(time.find('[0-9.]+'))
          * {'': 1.0, 'm': 60.0, 'h': 3600.0, 'd': 86400.0}[time.find('[mhd]')] * 1000.0 + 0.5))
    - name: named
      expression: >-
        variables.annotations[?'cni-drain/gate-containers'].orValue('').lowerAscii().findAll('[^,;\\s]+')
    - name: chosen
      expression: >-
        object.spec.containers.transformList(index, container,
          size(variables.named) == 0 || container.name in variables.named, index)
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
        || !(variables.runtimeClass in {{ .Values.gate.runtimeClasses | default list | concat (list "") | toJson }})
        || variables.asksForIstio
        || variables.asksForLinkerd
        || variables.allContainers.exists(container,
          container.name in ['istio-proxy', 'linkerd-proxy', 'kuma-sidecar', 'consul-dataplane'])
        || object.spec.?initContainers.orValue([]).exists(container,
          container.?securityContext.?privileged.orValue(false)
          || container.?securityContext.?capabilities.?add.orValue([])
            .exists(name, name.lowerAscii() in ['net_admin', 'cap_net_admin', 'all']))
        || variables.isVirtual
        || variables.allContainers.exists(container,
          dyn(container).?resources.?limits[?'vpc.amazonaws.com/pod-eni'].hasValue())
        || variables.labels[?'app.kubernetes.io/name'].orValue('') == 'cni-drain'
        || variables.grace <= 0
        || variables.isApplied
        || variables.named.exists(name, !object.spec.containers.exists(container, container.name == name))
        || size(variables.named) == 0
          && object.spec.?initContainers.orValue([]).exists(container, container.?lifecycle.?preStop.hasValue())
    - name: addsAWait
      expression: >-
        !variables.isLeftAlone
        && variables.chosen.all(index, variables.hooks[index] == '')
        && ('cni-drain/gate' in variables.labels || dyn(object.metadata).?ownerReferences.orValue([])
          .all(owner, owner.kind in ['ReplicaSet', 'ReplicationController']))
    - name: replacesASleep
      expression: >-
        !variables.isLeftAlone
        && variables.mode == 'replace-sleep'
        && variables.chosen.all(index, variables.sleeps[index] != '')
        && variables.chosen.all(index, variables.milliseconds[index] == variables.milliseconds[variables.chosen[0]])
        {{- range $key, $value := include "cni-drain.agentNodes" . | fromJson }}
        && variables.nodeSelector[?{{ toJson $key }}].orValue('') == {{ toJson $value }}
        {{- end }}
    - name: gated
      expression: "variables.addsAWait || variables.replacesASleep ? variables.chosen : []"
    - name: restored
      expression: >-
        variables.replaced.transformList(index, hook, hook != '?' && !(index in variables.gated), index)
    - name: typed
      expression: >-
        variables.annotations[?'cni-drain/gate-parameters'].orValue('').trim().replace('\r', '').replace('\n', '&')
    # kubelet cannot send anything else. The agent leaves an Event for what is dropped here.
    - name: ownQuery
      expression: >-
        !variables.typed.matches('^[?]?[ -"$-~]{0,512}$') ? ''
        : variables.typed.startsWith('?') ? variables.typed.substring(1) : variables.typed
    - name: defaultSleep
      expression: (duration('{{ $sleep }}') + duration('999999999ns')).getSeconds()
    - name: hasCloudBalancer
      expression: >-
        object.spec.?readinessGates.orValue([]).exists(gate,
          gate.conditionType.startsWith('target-health.elbv2.k8s.aws/')
          || gate.conditionType == 'cloud.google.com/load-balancer-neg-ready')
    - name: query
      expression: >-
        !variables.addsAWait || !variables.hasCloudBalancer ? variables.ownQuery
        : 'sleep=' + string([variables.defaultSleep, 150].max()) + (variables.ownQuery == '' ? '' : '&' + variables.ownQuery)
    - name: pairs
      expression: variables.query.replace(' ', '').lowerAscii().split('&')
    # For each parameter that can lengthen a wait, the seconds of its last value that can be read.
    - name: waits
      expression: >-
        ['sleep=', 'min=', 'timeout=', 'quiet='].map(key, [key == 'sleep=' ? variables.defaultSleep : 0]
          + variables.pairs.filter(pair, pair.startsWith(key)).map(pair, pair.substring(size(key)))
            .filter(text, size(text) <= 20 && text.matches('^({{ $number }}|({{ $number }}(ms|s|m|h))+)$'))
            .map(text, (duration(text.matches('[0-9]$') ? text + 's' : text) + duration('999999999ns')).getSeconds()))
          .map(all, all[size(all) - 1])
    - name: newGrace
      expression: "variables.grace + (variables.addsAWait ? variables.waits.max() : 0)"
    - name: path
      expression: >-
        '/cni-drain?' + (variables.addsAWait ? 'replaces=nothing&reserve=' + string(variables.grace)
          : 'sleep=' + variables.sleeps[variables.chosen[0]] + '&replaces=sleep')
        + (variables.query == '' ? '' : '&' + variables.query)
    # Our annotations as they should be. An empty one should not be there.
    - name: notes
      expression: >-
        {
          'gate-original-hooks': variables.gated.map(index,
            object.spec.containers[index].name + '=' + variables.hooks[index]).join(';'),
          'gate-raised-grace': variables.addsAWait ? string(variables.grace) + ' to ' + string(variables.newGrace) : '',
          'gate-injected': variables.gated.map(index,
              (variables.addsAWait ? 'added the hook to ' : 'replaced sleep ' + variables.sleeps[index] + ' in ')
                + object.spec.containers[index].name).join('; ')
            + (variables.addsAWait ? '; raised the grace period from ' + string(variables.grace)
              + ' s to ' + string(variables.newGrace) + ' s' : '')
        }
  mutations:
    - patchType: JSONPatch
      jsonPatch:
        expression: >-
          size(variables.gated) == 0 && !variables.wasChanged ? [] :
          variables.gated.filter(index, !has(object.spec.containers[index].lifecycle)).map(index,
            JSONPatch{op: 'add', path: '/spec/containers/' + string(index) + '/lifecycle', value: {}})
          + variables.gated.map(index,
            JSONPatch{op: 'add', path: '/spec/containers/' + string(index) + '/lifecycle/preStop',
              value: {'httpGet': {'path': dyn(variables.path), 'port': dyn({{ $port }})}}})
          + variables.restored.map(index, variables.hooks[index] == ''
            ? JSONPatch{op: 'remove', path: '/spec/containers/' + string(index) + '/lifecycle'
              + (size(dyn(object.spec.containers[index].lifecycle)) == 1 ? '' : '/preStop')}
            : JSONPatch{op: 'add', path: '/spec/containers/' + string(index) + '/lifecycle/preStop',
              value: variables.hooks[index].startsWith('sleep') ? dyn({'sleep': {'seconds': int(variables.sleeps[index])}})
                : dyn({'exec': {'command': variables.hooks[index].substring(5).split('|')}})})
          + [JSONPatch{op: 'add', path: '/spec/terminationGracePeriodSeconds', value: variables.newGrace}]
          + (has(object.metadata.annotations) ? [] : [JSONPatch{op: 'add', path: '/metadata/annotations', value: {}}])
          + variables.notes.filter(key, variables.notes[key] != '').map(key,
            JSONPatch{op: 'add', path: '/metadata/annotations/cni-drain~1' + key, value: variables.notes[key]})
          + variables.notes.filter(key, variables.notes[key] == '' && ('cni-drain/' + key) in variables.annotations).map(key,
            JSONPatch{op: 'remove', path: '/metadata/annotations/cni-drain~1' + key})
{{- end }}
