# shellcheck shell=bash
# The benchmark's cases for rollouts. They use the functions of server.sh.

operate() {
    "${binary:?}-server" --state "${scratch:?}/state" "$@"
}

# Removes one of two SSH keys from 200 real `glowplug follow` processes, each under its own --root.
case_keys() {
    local number root key='ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAIPa5uKa1e2/Qc5FDonqxFwWb5weSSvYA7Lj0dt1ZNKpk' followers=()
    ip route replace local 10.1.0.0/16 dev lo
    list_machines 200
    start_server
    for number in {1..200}; do
        root=${scratch:?}/w$number
        mkdir -p "$root/etc/glowplug"
        operate settings "w$number" >"$root/etc/glowplug/node.yaml"
        "${binary:?}" node --config "$root/etc/glowplug/node.yaml" --root "$root" >"$scratch/log" 2>&1 || die "$(cat "$scratch/log")"
        "$binary" follow --root "$root" 2>/dev/null &
        followers+=($!)
    done
    cp "$scratch/cluster.yaml" "$scratch/one-key.yaml"
    for ((round = 1; round <= ${rounds:?}; round++)); do
        sed -i "s|^ssh_authorized_key: \(.*\)|ssh_authorized_key: [\1, $key]|" "$scratch/cluster.yaml"
        measure add-key "$binary-server" --state "$scratch/state" rollout
        [[ $(grep -rlF "$key" "$scratch"/w*/home | wc -l) == 200 ]] || die "the key was not added"
        cp "$scratch/one-key.yaml" "$scratch/cluster.yaml"
        measure remove-key "$binary-server" --state "$scratch/state" rollout
        ! grep -rqF "$key" "$scratch"/w*/home || die "the key was not removed"
    done
    echo "remove-key: median $(median remove-key) s"
    kill "${followers[@]}"
    stop "${server:?}"
}

# time_turns NAME COUNT MILLISECONDS FLAG...: times a rollout to simulated workers whose turns take
# that long. The start and the end of each turn are left in $scratch/turns.
time_turns() {
    local crowd
    ip route replace local 10.1.0.0/16 dev lo
    ulimit -n "$(ulimit -Hn)"
    list_machines "$2"
    start_server
    "${CARGO_TARGET_DIR:-target}/debug/examples/crowd" 8443 "$2" --turns "$3" >"$scratch/turns" &
    crowd=$!
    sleep $((3 + $2 / 100))
    measure "$1" "$binary-server" --state "$scratch/state" rollout --reboot "${@:4}"
    [[ $(wc -l <"$scratch/turns") == "$2" ]] || die "not every worker had its turn"
    stop "$crowd"
    stop "$server"
}

# One round is enough here, because nearly all of the time is the simulated drains.
case_parallel() {
    time_turns ten-at-once 40 10000 --parallel 10
    time_turns one-at-a-time 40 10000
    compare ten-at-once one-at-a-time
}

case_gaps() {
    local machines
    for machines in 10 1000; do
        time_turns "turns-$machines" "$machines" 50
        awk 'NR > 1 { gap = $1 - end; sum += gap; if (gap > most) most = gap } { end = $2 }
            END { printf "%d workers: a gap between turns is %.3f s on average, and at most %.3f s\n", NR, sum / (NR - 1), most }' "$scratch/turns"
    done
}
