apiVersion: v2
name: cleat
description: Container networking that leaves nothing behind
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.21.0-0"
