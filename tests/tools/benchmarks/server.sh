# shellcheck shell=bash
# The benchmark's cases for glowplug-server.

# list_machines COUNT: writes a cluster file, in which the worker wN has the address 10.1.0.0 + N.
list_machines() {
    awk -v count="$1" 'BEGIN {
        print "cluster_name: many\nserver_address: 127.0.0.1\nos_version: 4459.2.1\nssh_authorized_key: ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAIKYN0jacfkgeGNYUn8WJE1xFC92+bEs5qNUCLQod2s73\napi_servers: [k8s]\nadmission: address\npod_cidr: 10.64.0.0/10"
        print "controllers: [{name: c, mac: 52-54-01-00-00-00, domain: c.example.com}]\nworkers:"
        for (i = 1; i <= count; i++)
            printf "- {name: w%d, mac: 52-54-00-00-%02x-%02x, domain: w%d.example.com, node_ip: 10.1.%d.%d}\n", i, i / 256, i % 256, i, i / 256, i % 256
    }' >"${scratch:?}/cluster.yaml"
}

# Starts glowplug-server with a new state folder, sets $server to its PID, and waits until it answers.
start_server() {
    rm -rf "${scratch:?}/state"
    "${binary:?}-server" run "$scratch/cluster.yaml" --state "$scratch/state" 2>"$scratch/server.log" &
    server=$!
    await_port 8081
    curl -fsm 120 -o /dev/null 127.0.0.1:8081/healthz || die "$(cat "$scratch/server.log")"
}

stop() {
    kill "$1"
    wait "$1" || true
}

peak_kib() {
    awk '$1 == "VmHWM:" { print $2 }' "/proc/$1/status"
}

# record NAME SECONDS PID: records a result as `measure` does, for a server that is still running.
record() {
    echo "$2 0 0 $(peak_kib "$3")" >>"$scratch/$1.times"
    awk -v name="$1" 'END { printf "  %-22s %6.2f s  %6.1f MiB\n", name, $1, $4 / 1024 }' "$scratch/$1.times"
}

# glowplug-server and cfssl both sign with a P-256 CA.
case_enrolment() {
    local crowd=${CARGO_TARGET_DIR:-target}/debug/examples/crowd seconds
    ip route replace local 10.1.0.0/16 dev lo
    ulimit -n "$(ulimit -Hn)"
    list_machines 1000
    # The server looks the API's name up before it signs for a worker, and there is no DNS here.
    printf '127.0.0.1 localhost\n192.0.2.1 k8s c.example.com\n' >"$scratch/hosts"
    mount --bind "$scratch/hosts" /etc/hosts
    for ((round = 1; round <= ${rounds:?}; round++)); do
        start_server
        seconds=$("$crowd" 8443 1000)
        record glowplug-server "$seconds" "$server"
        "$binary-server" --state "$scratch/state" wait --timeout 0 w{1..1000} >/dev/null
        stop "$server"
        start_cfssl 256
        : "${cfssl_url:?}"
        seconds=$("$crowd" "${cfssl_url##*:}" 1000 "$(cat "$scratch/cfssl.key")")
        record cfssl "$seconds" $!
        stop $!
    done
    umount /etc/hosts
    compare glowplug-server cfssl
}

# The bytes that the server sends to its disk while 1,000 machines poll and nothing changes.
case_polls() {
    local crowd before
    ip route replace local 10.1.0.0/16 dev lo
    ulimit -n "$(ulimit -Hn)"
    list_machines 1000
    start_server
    "${CARGO_TARGET_DIR:-target}/debug/examples/crowd" 8443 1000 --poll &
    crowd=$!
    sleep 45
    before=$(awk '$1 == "write_bytes:" { print $2 }' "/proc/$server/io")
    sleep 180
    kill -0 "$crowd" || die "a machine's poll failed"
    awk -v before="$before" '$1 == "write_bytes:" {
        printf "polls: %d bytes in three minutes, or %.1f MB a day\n", $2 - before, ($2 - before) * 480 / 1e6
    }' "/proc/$server/io"
    stop "$crowd"
    stop "$server"
}

case_images() {
    local image url size mirror
    image=$(cached_release full)/assets/flatcar/current/flatcar_production_image.bin.bz2
    list_machines 1
    start_server
    cp "$image" "$scratch/state/assets/image"
    size=$(stat -c %s "$image")
    serve "$scratch/state"
    sync
    for ((round = 1; round <= rounds; round++)); do
        for url in glowplug-server=http://127.0.0.1:8080 "nginx=${mirror:?}"; do
            measure "${url%%=*}" xargs -a <(seq 20) -P 20 -I{} curl -fs -o /dev/null -w '%{size_download}\n' "${url#*=}/assets/image"
            [[ $(grep -cx "$size" "$scratch/log") == 20 ]] || die "${url%%=*} did not send 20 complete copies of the image"
        done
    done
    compare glowplug-server nginx
    echo "The memory above is curl's. The server's peak: $(($(peak_kib "$server") / 1024)) MiB"
    stop "$server"
}

case_fleet() {
    local machines started seconds
    for ((round = 1; round <= rounds; round++)); do
        for machines in 10 10000; do
            list_machines $((machines - 1))
            started=$(date +%s%3N)
            start_server
            seconds=$(($(date +%s%3N) - started))e-3
            measure "ipxe-$machines" ab -k -n 5000 'http://127.0.0.1:8080/ipxe?mac=52-54-00-00-00-09'
            ! grep -E 'Non-2xx|Failed requests: +[1-9]' "$scratch/log" || die "/ipxe failed"
            # The peak memory should include a view of the status page, and a reload, during which
            # the server holds two versions of the cluster file.
            curl -fs -o /dev/null 127.0.0.1:8081/machines
            echo 'certificate_lifetime: 30d' >>"$scratch/cluster.yaml"
            timeout 120 grep -q 'reloaded' <(tail --pid="$server" -f "$scratch/server.log")
            record "start-$machines" "$seconds" "$server"
            stop "$server"
        done
    done
    compare start-10000 start-10
    compare ipxe-10000 ipxe-10
}

cpu_ticks() {
    awk '{ print $14 + $15 }' "/proc/$server/stat"
}

# time_edit NAME: records the CPU time that the server takes to load an edit of the cluster file.
time_edit() {
    local before
    start_server
    sleep 1
    before=$(cpu_ticks)
    echo 'certificate_lifetime: 30d' >>"$scratch/cluster.yaml"
    timeout 120 grep -q 'reloaded' <(tail --pid="$server" -f "$scratch/server.log")
    record "$1" "$(($(cpu_ticks) - before))e-2" "$server"
    stop "$server"
}

case_edits() {
    {
        printf 'variant: flatcar\nversion: 1.0.0\nstorage:\n  files:\n'
        printf '  - {path: /etc/site/%d, contents: {inline: setting}}\n' {1..200}
    } >"$scratch/large.bu"
    for ((round = 1; round <= rounds; round++)); do
        list_machines 999
        time_edit edit-1000
        list_machines 999
        echo 'snippets: [large.bu]' >>"$scratch/cluster.yaml"
        time_edit with-snippet
        list_machines 9999
        time_edit edit-10000
    done
    compare edit-1000 with-snippet
    compare edit-1000 edit-10000
}

# The server's copy of the snapshot stands in for one that a controller has just sent. Like etcd's own,
# it is followed by its SHA-256 digest. It is as compressible as base64.
case_backup() {
    local state=$scratch/state recipient
    list_machines 999
    start_server
    stop "$server"
    head -c 768M /dev/urandom | base64 -w 0 >"$state/etcd-snapshot.db"
    openssl dgst -sha256 -binary "$state/etcd-snapshot.db" >"$scratch/digest"
    cat "$scratch/digest" >>"$state/etcd-snapshot.db"
    recipient=$(age-keygen 2>/dev/null | tee "$scratch/identity" | age-keygen -y)
    for ((round = 1; round <= rounds; round++)); do
        rm -f "$scratch"/saved*
        sync
        # shellcheck disable=SC2016 # the inner shell expands these
        measure tar-zstd-age bash -eo pipefail -c 'tar -C "$0" -c state.db etcd-snapshot.db | zstd | age -r "$1" >"$2"; sync "$2"' "$state" "$recipient" "$scratch/saved.age"
        measure backup "$binary-server" --state "$state" backup "$scratch/saved" --encrypt-to "$recipient"
        measure restore "$binary-server" --state "$scratch/restored" restore "$scratch/saved" --identity "$scratch/identity"
        rm -r "$scratch/restored"
    done
    compare backup tar-zstd-age
}
