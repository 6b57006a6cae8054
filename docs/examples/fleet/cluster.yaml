# Fifteen machines: three controllers, eight for compute, and four with disks for Ceph.
# For glowplug-server, put server_address in place of matchbox_http_endpoint, and drop both cfssl keys.
cluster_name: mercury
matchbox_http_endpoint: http://matchbox.example.com:8080
master_address: k8s.example.com:6443
defaults: 3
kubernetes_version: v1.34.3
os_version: 4459.2.1
cached_install: true
ssh_authorized_key: ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAIKYN0jacfkgeGNYUn8WJE1xFC92+bEs5qNUCLQod2s73 admin   # use your own

x-signer: &signer
  auth_key_file: /etc/glowplug/cfssl.key
cfssl: {<<: *signer, servers: ["http://ca.example.com:8888"]}
etcd_cfssl: {<<: *signer, servers: ["http://ca.example.com:8890"], auth_key_file: /etc/glowplug/etcd-cfssl.key}

proxy: {http: "http://proxy.example.com:3128", no_proxy: [.example.com, 10.0.0.0/8]}
trusted_cas: [registry-ca.pem]
kernel_args: [nameserver=10.0.0.53, "console=ttyS0,115200n8"]
snippets: [inotify.bu]
node_labels: [topology.kubernetes.io/region=north]

classes:
  compute:
    install_disk: transport=nvme,smallest
    node_labels: [pool=compute]
    system_reserved_memory: 2Gi
    kubelet_config: {maxPods: 200}
  storage:
    install_disk: transport=sata,smallest
    keep_partitions: ["ceph-*"]
    node_labels: [pool=storage]
    node_taints: ["storage=ceph:NoSchedule"]
  rack-a: {node_labels: [topology.kubernetes.io/zone=a]}
  rack-b: {node_labels: [topology.kubernetes.io/zone=b]}

controllers:
  - {name: c1, mac: "52:54:00:00:00:c1", domain: c1.example.com, classes: [rack-a]}
  - {name: c2, mac: "52:54:00:00:00:c2", domain: c2.example.com, classes: [rack-b]}
  - {name: c3, mac: "52:54:00:00:00:c3", domain: c3.example.com, classes: [rack-a]}
workers:
  - {name: w1, mac: "52:54:00:00:00:01", domain: w1.example.com, classes: [compute, rack-a]}
  - {name: w2, mac: "52:54:00:00:00:02", domain: w2.example.com, classes: [compute, rack-a]}
  - {name: w3, mac: "52:54:00:00:00:03", domain: w3.example.com, classes: [compute, rack-a]}
  - {name: w4, mac: "52:54:00:00:00:04", domain: w4.example.com, classes: [compute, rack-a]}
  - {name: w5, mac: "52:54:00:00:00:05", domain: w5.example.com, classes: [compute, rack-b]}
  - {name: w6, mac: "52:54:00:00:00:06", domain: w6.example.com, classes: [compute, rack-b]}
  - {name: w7, mac: "52:54:00:00:00:07", domain: w7.example.com, classes: [compute, rack-b]}
  - {name: w8, mac: "52:54:00:00:00:08", domain: w8.example.com, classes: [compute, rack-b], system_reserved_cpu: "1"}
  - {name: s1, mac: "52:54:00:00:00:51", domain: s1.example.com, classes: [storage, rack-a]}
  - {name: s2, mac: "52:54:00:00:00:52", domain: s2.example.com, classes: [storage, rack-a]}
  - {name: s3, mac: "52:54:00:00:00:53", domain: s3.example.com, classes: [storage, rack-b]}
  - {name: s4, mac: "52:54:00:00:00:54", domain: s4.example.com, classes: [storage, rack-b]}
