apiVersion: v2
name: dnsdrop
description: Shows on every node which DNS or VPN packet died, what killed it and what to change
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.30.0-0"
