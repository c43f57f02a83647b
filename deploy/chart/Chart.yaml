apiVersion: v2
name: cni-drain
description: Holds a pod's network until its TCP flows have drained
type: application
version: 0.4.0
appVersion: 0.4.0
kubeVersion: ">=1.28.0-0"
