# shellcheck shell=bash
# The benchmark's `width` case. It runs each command whose work depends on the size of the fleet, on
# one fleet and on another ten times as large, and prints the CPU times side by side.

# cpu_of NAME COMMAND...: records the CPU time of a command, and the server's meanwhile.
cpu_of() {
    local name=$1 before=0 after=0
    shift
    [[ ! -e /proc/${server:?} ]] || before=$(cpu_ticks)
    /usr/bin/time -o "${scratch:?}/time" -f '%U %S' "$@" >"${scratch:?}/log" 2>&1 </dev/null || die "$name failed: $(tail "$scratch/log")"
    [[ ! -e /proc/$server ]] || after=$(cpu_ticks)
    awk -v name="$name" -v ticks=$((after - before)) '{ print name "\t" $1 + $2 + ticks / 100 }' "$scratch/time" >>"$scratch/width"
}

# A node's work depends on its settings, so this gives a worker a tenth as many labels as there are
# machines.
time_node_commands() {
    local node=(--config "$scratch/node.yaml" --root "$scratch/root-$1")
    {
        "${binary:?}-server" --state "$scratch/state" settings spare
        echo "node_labels: [$(seq -s, -f 'example.com/label-%g=yes' $(($1 / 10)))]"
    } >"$scratch/node.yaml"
    cpu_of node "$binary" node "${node[@]}"
    cpu_of 'node, unchanged' "$binary" node "${node[@]}"
    cpu_of status "$binary" status "${node[@]}"
}

time_commands() {
    local count=$1 operate=("${binary:?}-server" --state "$scratch/state") file=$scratch/cluster.yaml command route
    list_machines "$count"
    echo '- {name: spare, mac: 52-54-02-00-00-00, domain: spare.example.com, node_ip: 10.1.250.1}' >>"$file"
    start_server
    "${CARGO_TARGET_DIR:-target}/debug/examples/crowd" 8443 "$count" >/dev/null
    for command in check plan images; do
        cpu_of "$command" "${operate[@]}" "$command" "$file"
    done
    for command in machines 'machines --json' 'show w7' 'settings w7' events kubeconfig 'wait --timeout 0 w7' \
        'rollout --dry-run' 'secret list' 'reinstall --yes w8' 'retire --yes w9'; do
        # shellcheck disable=SC2086 # each is several words
        cpu_of "$command" "${operate[@]}" $command
    done
    for route in machines metrics healthz; do
        cpu_of "GET /$route" curl -fs "127.0.0.1:8081/$route"
    done
    time_node_commands "$count"
    cpu_of backup "${operate[@]}" backup "$scratch/backup-$count"
    stop "$server"
    cpu_of 'restore --dry-run' "${operate[@]}" restore --dry-run "$scratch/backup-$count"
    cpu_of restore "${operate[@]}" restore "$scratch/backup-$count"
    cpu_of reissue "${operate[@]}" reissue
    sed -i '/^admission/d; s|^server_address.*|matchbox_http_endpoint: http://m\ncfssl: {servers: [ca]}\netcd_cfssl: {servers: [etcd-ca]}|' "$file"
    cpu_of render "$binary" render "$file" -o "$scratch/rendered-$count"
    cpu_of 'render, unchanged' "$binary" render "$file" -o "$scratch/rendered-$count"
    awk -v count="$count" 'BEGIN {
        print "name,role,mac,domain"
        for (i = 0; i < count; i++) printf "m%d,%s,52:54:00:00:%02x:%02x,m%d.example.com\n", i, i ? "worker" : "controller", i / 256, i % 256, i
    }' >"$scratch/machines.csv"
    cpu_of init "${operate[@]}" init --from "$scratch/machines.csv"
    printf '{variant: flatcar, version: 1.0.0, storage: {files: [%s]}}' "$(seq -s, -f '{path: /etc/%g}' "$count")" >"$scratch/files.bu"
    cpu_of translate "$binary" translate "$scratch/files.bu"
}

case_width() {
    ip route replace local 10.1.0.0/16 dev lo
    ulimit -n "$(ulimit -Hn)"
    printf '127.0.0.1 localhost\n192.0.2.1 k8s c.example.com\n' >"$scratch/hosts"
    mount --bind "$scratch/hosts" /etc/hosts
    time_commands 300
    time_commands 3000
    umount /etc/hosts
    echo "CPU seconds with 300 and with 3,000 enrolled machines:"
    awk -F'\t' '$1 in small { printf "  %-22s %6.2f %6.2f\n", $1, small[$1], $2 } { small[$1] = $2 }' "$scratch/width"
}
