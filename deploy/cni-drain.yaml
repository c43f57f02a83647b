# Generated from deploy/chart by `cargo xtask manifest`.
---
# Source: cni-drain/templates/agent-rbac.yaml
apiVersion: v1
kind: ServiceAccount
metadata:
  name: cni-drain
  namespace: kube-system
---
# Source: cni-drain/templates/agent.yaml
# It never changes. An agent that sees it go knows that it is being uninstalled.
apiVersion: v1
kind: ConfigMap
metadata:
  name: cni-drain
  namespace: kube-system

---
# Source: cni-drain/templates/way-out.yaml
apiVersion: v1
kind: ConfigMap
metadata:
  name: cni-drain-run-inject-undo-to-get-replaced-sleeps-back
  namespace: kube-system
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
      {{- range .items}}{{$it := .}}{{with .spec.template.metadata.annotations}}
      {{- if index . "cni-drain/gate-original-hooks"}}
      {{- printf "%s %s/%s\n" $it.metadata.namespace $it.kind $it.metadata.name}}{{end}}{{end}}{{end}}' |
    while read -r namespace workload; do
      for try in 1 2 3 4 5; do
        kubectl get -n "$namespace" "$workload" -o yaml | kubectl cni-drain inject --undo | kubectl replace -f - && break
      done
    done

---
# Source: cni-drain/templates/agent-rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: cni-drain
rules:
  - {apiGroups: [""], resources: [pods], verbs: [get, list, watch]}
  - {apiGroups: [""], resources: [events], verbs: [create]}
  - {apiGroups: [""], resources: [nodes], verbs: [get]}
  - {apiGroups: [""], resources: [namespaces], verbs: [get, list, watch]}
  - {apiGroups: [""], resources: [services], verbs: [list]}
  - {apiGroups: [discovery.k8s.io], resources: [endpointslices], verbs: [list]}
  - {apiGroups: [apps], resources: [deployments], verbs: [get]}
---
# Source: cni-drain/templates/agent-rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: cni-drain
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: cni-drain}
subjects:
  - {kind: ServiceAccount, name: cni-drain, namespace: kube-system}
---
# Source: cni-drain/templates/agent-rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: cni-drain
  namespace: kube-system
rules:
  - {apiGroups: [apps], resources: [daemonsets], resourceNames: [cni-drain], verbs: [get]}
  - {apiGroups: [""], resources: [configmaps], resourceNames: [cni-drain], verbs: [list, watch]}

---
# Source: cni-drain/templates/agent-rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: cni-drain
  namespace: kube-system
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: cni-drain}
subjects:
  - {kind: ServiceAccount, name: cni-drain, namespace: kube-system}
---
# Source: cni-drain/templates/agent.yaml
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: cni-drain
  namespace: kube-system
  labels:
    app.kubernetes.io/name: cni-drain
    app.kubernetes.io/instance: cni-drain
    app.kubernetes.io/component: agent
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: cni-drain
      app.kubernetes.io/instance: cni-drain
      app.kubernetes.io/component: agent
  updateStrategy:
    rollingUpdate:
      maxUnavailable: 10%
  template:
    metadata:
      labels:
        app.kubernetes.io/name: cni-drain
        app.kubernetes.io/instance: cni-drain
        app.kubernetes.io/component: agent
    spec:
      serviceAccountName: cni-drain
      hostNetwork: true
      priorityClassName: "system-node-critical"
      terminationGracePeriodSeconds: 120
      tolerations:
        - operator: Exists
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
            - matchExpressions:
              - key: kubernetes.io/arch
                operator: In
                values:
                - amd64
                - arm64
              - key: eks.amazonaws.com/compute-type
                operator: NotIn
                values:
                - fargate
              - key: type
                operator: NotIn
                values:
                - virtual-kubelet
      nodeSelector:
        kubernetes.io/os: linux
      containers:
        - name: agent
          image: "localhost/cni-drain:0.4.0"
          imagePullPolicy: IfNotPresent
          args:
            - run
            - --install
            - --daemon-set=$(OWN_NAMESPACE)/$(OWN_NAME)
            - --listen=127.0.0.1:9754
            - --max-flows=262144
            - --netns-dir=/var/run/netns
            - --gate-port=9755
            - --gate-defaults=keepAlive=close&min=0s&quiet=2s&sleep=15s&until=safe
            - --log-format=text
            - --log-level=info
          env:
            - {name: OWN_NAMESPACE, valueFrom: {fieldRef: {fieldPath: metadata.namespace}}}
            - {name: OWN_NAME, valueFrom: {fieldRef: {fieldPath: spec.serviceAccountName}}}
            - {name: CNI_DRAIN_NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
            - {name: CNI_DRAIN_PLUGIN_CONFIG, value: "{\"deadline\":\"10s\",\"idleAfter\":\"2s\",\"mode\":\"enforce\",\"namespaces\":[],\"reset\":true,\"runDir\":\"/run/cni-drain\",\"shield\":true,\"silentAfter\":\"3s\"}"}
            - {name: CNI_DRAIN_RUN_DIR, value: "/run/cni-drain"}
            - {name: CNI_DRAIN_CNI_CONF_DIR, value: "/etc/cni/net.d"}
            - {name: CNI_DRAIN_CNI_BIN_DIR, value: "/opt/cni/bin"}
            - {name: CNI_DRAIN_TRUST_BIN_DIR, value: "false"}
            - {name: CNI_DRAIN_CONVERT_SINGLE_CONFIG, value: "false"}
            - {name: CNI_DRAIN_CGROUP, value: /host/cgroup}
            - {name: CNI_DRAIN_PIN_DIR, value: /host/bpf/cni-drain}
          ports:
            - {name: metrics, containerPort: 9754}
          startupProbe:
            httpGet: {host: 127.0.0.1, port: metrics, path: /healthz}
            periodSeconds: 1
            timeoutSeconds: 30
            failureThreshold: 600
          livenessProbe:
            httpGet: {host: 127.0.0.1, port: metrics, path: /healthz}
            periodSeconds: 30
            timeoutSeconds: 30
            failureThreshold: 10
          readinessProbe:
            httpGet: {host: 127.0.0.1, port: metrics, path: /readyz}
            periodSeconds: 2
            timeoutSeconds: 30
          resources:
            requests:
              cpu: 10m
              memory: 64Mi
          securityContext:
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL], add: [SYS_ADMIN, NET_ADMIN, NET_RAW, DAC_OVERRIDE, CHOWN]}
            seccompProfile: {type: RuntimeDefault}
          volumeMounts:
            - {name: run, mountPath: "/run/cni-drain"}
            - {name: netns, mountPath: "/var/run/netns", mountPropagation: HostToContainer, readOnly: true}
            - {name: cni-conf, mountPath: "/etc/cni/net.d"}
            - {name: cni-bin, mountPath: "/opt/cni/bin"}
            - {name: cgroup, mountPath: /host/cgroup, readOnly: true}
            - {name: bpf, mountPath: /host/bpf}
      volumes:
        - {name: run, hostPath: {path: "/run/cni-drain", type: DirectoryOrCreate}}
        - {name: netns, hostPath: {path: "/var/run/netns", type: DirectoryOrCreate}}
        - {name: cni-conf, hostPath: {path: "/etc/cni/net.d", type: DirectoryOrCreate}}
        - {name: cni-bin, hostPath: {path: "/opt/cni/bin", type: DirectoryOrCreate}}
        - {name: cgroup, hostPath: {path: /sys/fs/cgroup, type: Directory}}
        - {name: bpf, hostPath: {path: /sys/fs/bpf, type: Directory}}
