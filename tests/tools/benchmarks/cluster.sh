# shellcheck shell=bash
# The benchmark's cases for `glowplug node`, `render`, `balance` and `vip`.

# P-256 is cfssl's default curve. The cfssl scripts that glowplug replaces use a P-521 CA, whose
# signatures take the server much longer.
case_certificates() {
    time_certificates 256
    time_certificates 521
}

time_certificates() {
    echo "with a P-$1 CA:"
    start_cfssl "$1"
    cat >"${scratch:?}/node.yaml" <<YAML
{master_address: k8s, node_name: node1, node_ip: 192.0.2.1, cfssl: {servers: ["${cfssl_url:?}"], auth_key_file: $scratch/cfssl.key}}
YAML
    cat >"$scratch/client.json" <<JSON
{"signing": {"default": {"auth_remote": {"remote": "ca", "auth_key": "key"}}}, "remotes": {"ca": "localhost:${cfssl_url##*:}"},
 "auth_keys": {"key": {"type": "standard", "key": "$(cat "$scratch/cfssl.key")"}}}
JSON
    for name in node kubelet; do
        echo "{\"CN\":\"system:$name:node1\",\"names\":[{\"O\":\"system:${name}s\"}],\"key\":{\"algo\":\"ecdsa\",\"size\":384}}" >"$scratch/$name.csr.json"
    done
    # Like the scripts that glowplug replaces, this fetches the CA's certificate after each signing.
    cat >"$scratch/scripts" <<'SCRIPT'
set -euo pipefail
ssl=root/etc/kubernetes/ssl
mkdir -p $ssl
cfssl gencert -config client.json -profile client -hostname node1,192.0.2.1 node.csr.json | cfssljson -bare $ssl/node
cfssl info -config client.json | cfssljson -bare $ssl/ca
cfssl gencert -config client.json -profile client-server -hostname node1,192.0.2.1 kubelet.csr.json | cfssljson -bare $ssl/kubelet
cfssl info -config client.json | cfssljson -bare $ssl/ca
SCRIPT
    (cd "$scratch" && hyperfine --shell=none --style basic --warmup 3 --runs $((20 * ${rounds:?})) --prepare 'sh -c "rm -rf root; sync"' \
        -n glowplug "${binary:?} node --config node.yaml --root root" -n cfssl 'bash scripts')
}

case_render() {
    for machines in 1000 10000; do
        awk -v count="$machines" 'BEGIN {
            print "cluster_name: many\nmatchbox_http_endpoint: http://matchbox:8080\nos_version: 4459.2.1\npod_cidr: 10.64.0.0/10"
            print "ssh_authorized_key: ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAIKYN0jacfkgeGNYUn8WJE1xFC92+bEs5qNUCLQod2s73\napi_servers: [k8s]\ncfssl: {servers: [ca]}\netcd_cfssl: {servers: [etcd-ca]}"
            print "controllers: [{name: c, mac: 52-54-01-00-00-00, domain: c.example.com}]\nworkers:"
            for (i = 1; i < count; i++) printf "- {name: w%d, mac: 52-54-00-00-%02x-%02x, domain: w%d.example.com}\n", i, i / 256, i % 256, i
        }' >"$scratch/cluster.yaml"
        for ((round = 1; round <= rounds; round++)); do
            rm -rf "$scratch/rendered"
            sync
            measure "$machines-machines" "$binary" render "$scratch/cluster.yaml" -o "$scratch/rendered"
        done
    done
    compare 1000-machines 10000-machines
}

case_failover() {
    GLOWPLUG_BINARY=$binary "${CARGO_TARGET_DIR:-target}/debug/examples/failover" "$rounds"
}
