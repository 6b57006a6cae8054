# A stand-in for Typhoon's CoreDNS, with the same names and selectors.
apiVersion: apps/v1
kind: Deployment
metadata: {name: coredns, namespace: kube-system}
spec:
  replicas: 2
  selector: {matchLabels: {k8s-app: coredns, tier: control-plane}}
  template:
    metadata: {labels: {k8s-app: coredns, tier: control-plane}}
    spec: {containers: [{name: coredns, image: "registry.k8s.io/coredns/coredns:v1.13.1"}]}
---
apiVersion: v1
kind: Service
metadata: {name: coredns, namespace: kube-system}
spec:
  selector: {k8s-app: coredns}
  clusterIP: 10.3.0.10
  ports: [{name: dns, port: 53, protocol: UDP}, {name: dns-tcp, port: 53, protocol: TCP}]
