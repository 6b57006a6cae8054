cluster_name: mercury
matchbox_http_endpoint: http://matchbox.example.com:8080
ssh_authorized_key: ssh-ed25519 AAAA admin
master_address: k8s.example.com:6443
cfssl: {servers: [http://ca.example.com:8888], auth_key_file: /etc/glowplug/cfssl.key}
workers:
  - {name: w1, mac: "52:54:00:b2:2f:86", domain: w1.example.com}
