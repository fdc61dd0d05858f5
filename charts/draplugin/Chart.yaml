apiVersion: v2
name: draplugin
description: A DRA driver for NVIDIA GPUs whose pods can always be deleted
type: application
version: 0.2.0
appVersion: 0.2.0
kubeVersion: ">=1.32.0-0"
annotations:
  artifacthub.io/license: Apache-2.0
