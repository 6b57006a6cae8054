# A stand-in for Typhoon's kube-proxy and flannel, as they were before 2025. It has the same names and
# selectors, and the fields that would be wrong if they were merged with glowplug's.
apiVersion: apps/v1
kind: DaemonSet
metadata: {name: kube-proxy, namespace: kube-system}
spec:
  selector: {matchLabels: {k8s-app: kube-proxy, tier: node}}
  template:
    metadata: {labels: {k8s-app: kube-proxy, tier: node}}
    spec:
      hostNetwork: true
      containers:
        - name: kube-proxy
          image: registry.k8s.io/kube-proxy:v1.33.4
          command: [kube-proxy, --proxy-mode=ipvs]
          livenessProbe: {httpGet: {path: /healthz, port: 10256}}
          volumeMounts: [{name: kubeconfig, mountPath: /etc/kubernetes}, {name: etc-pki, mountPath: /etc/pki}]
      volumes:
        - {name: kubeconfig, configMap: {name: kubeconfig-in-cluster}}
        - {name: etc-pki, hostPath: {path: /etc/pki}}
---
apiVersion: v1
kind: ConfigMap
metadata: {name: flannel-config, namespace: kube-system}
data:
  net-conf.json: '{"Network": "10.2.0.0/16", "Backend": {"Type": "vxlan", "Port": 4789}}'
---
apiVersion: apps/v1
kind: DaemonSet
metadata: {name: flannel, namespace: kube-system}
spec:
  selector: {matchLabels: {k8s-app: flannel}}
  template:
    metadata: {labels: {k8s-app: flannel}}
    spec:
      hostNetwork: true
      containers:
        - name: flannel
          image: docker.io/flannel/flannel:v0.26.1
          volumeMounts: [{name: flannel-config, mountPath: /etc/kube-flannel/}]
      volumes: [{name: flannel-config, configMap: {name: flannel-config}}]
