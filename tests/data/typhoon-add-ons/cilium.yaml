# A stand-in for Typhoon's Cilium. It has the same names and selectors, and the fields that would be
# wrong if they were merged with glowplug's.
apiVersion: v1
kind: ConfigMap
metadata: {name: cilium, namespace: kube-system}
data: {ipam: cluster-pool, cluster-pool-ipv4-cidr: 10.2.0.0/16, kube-proxy-replacement: "true"}
---
apiVersion: apps/v1
kind: DaemonSet
metadata: {name: cilium, namespace: kube-system}
spec:
  selector: {matchLabels: {k8s-app: cilium-agent}}
  template:
    metadata: {labels: {k8s-app: cilium-agent}}
    spec:
      hostNetwork: true
      serviceAccountName: cilium-agent
      initContainers: [{name: mount-cgroup, image: "quay.io/cilium/cilium:v1.18.9"}]
      containers:
        - name: cilium-agent
          image: quay.io/cilium/cilium:v1.18.9
          args: [--config-dir=/tmp/cilium/config-map]
          env: [{name: KUBERNETES_SERVICE_HOST, valueFrom: {configMapKeyRef: {name: in-cluster, key: apiserver-host}}}]
          readinessProbe: {exec: {command: [cilium, status]}}
      volumes: [{name: config, configMap: {name: cilium}}]
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: cilium-operator, namespace: kube-system}
spec:
  selector: {matchLabels: {name: cilium-operator}}
  template:
    metadata: {labels: {name: cilium-operator}}
    spec:
      hostNetwork: true
      containers:
        - name: cilium-operator
          image: quay.io/cilium/operator-generic:v1.18.9
          ports: [{name: health, containerPort: 9234}]
      volumes: [{name: config, configMap: {name: cilium}}]
