# The cluster of cluster.rs, which adds `downloads`.
cluster_name: mercury
server_address: 192.0.2.1
os_version: 9999.0.0
cached_install: true
ssh_authorized_key: ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAIKYN0jacfkgeGNYUn8WJE1xFC92+bEs5qNUCLQod2s73
api_vip: 192.0.2.100
kubernetes_version: v1.33.4
networking: none
container_images: {coredns: "localhost/coredns:1"}
encrypt_secrets: false
audit_policy:
  apiVersion: audit.k8s.io/v1
  kind: Policy
  rules: [{level: Metadata, resources: [{group: "", resources: [secrets]}]}]
extra_args:
  kube_proxy: {conntrack-max-per-core: "0"}
extra_manifests:
  - |
    apiVersion: v1
    kind: Namespace
    metadata: {name: extra}
    ---
    apiVersion: v1
    kind: ConfigMap
    metadata: {name: greeting, namespace: extra}
    data: {text: hello}
kubelet_config:
  cgroupDriver: cgroupfs
  resolvConf: /etc/resolv.conf
  # The disk is the host's, however full that is, and an image that is deleted cannot be pulled.
  imageGCHighThresholdPercent: 100
  evictionHard: {nodefs.available: 1%, imagefs.available: 1%}
controllers:
  - {name: c1, mac: "52:54:00:00:00:11", domain: c1.example.com}
  - {name: c2, mac: "52:54:00:00:00:12", domain: c2.example.com}
  - {name: c3, mac: "52:54:00:00:00:13", domain: c3.example.com}
workers:
  - {name: w1, mac: "52:54:00:00:00:14", domain: w1.example.com, node_labels: [example.com/rack=old]}
